// Spells C++ types as lists of integers, so that the compiler tells us what a kernel takes. ctype.py reads them.
// This comes ahead of the user's source, out of reach of its macros, and keeps to C++11 for any `-std`.
#pragma once

struct __half;
struct __nv_bfloat16;

namespace aiogpu {

template <unsigned long long...> struct integers {};

namespace types {

enum Kind { Void, Bool, Char, Signed, Unsigned, Float, Half, Bfloat16, Complex, Address, Struct };

template <class T> T& instance();
template <bool> struct only_if {};
template <> struct only_if<true> { using type = void; };
template <class, class> struct same { static constexpr bool value = false; };
template <class T> struct same<T, T> { static constexpr bool value = true; };

// A type without its qualifiers and array extents.
template <class T> struct bare { using type = T; static constexpr bool is_const = false; };
template <class T> struct bare<const T> : bare<T> { static constexpr bool is_const = true; };
template <class T> struct bare<volatile T> : bare<T> {};
template <class T> struct bare<const volatile T> : bare<const T> {};
template <class T> struct bare<T* __restrict__> : bare<T*> {};
template <class T, decltype(sizeof 0) N> struct bare<T[N]> : bare<T> {};
template <class T, decltype(sizeof 0) N> struct bare<const T[N]> : bare<const T> {};
template <class T, decltype(sizeof 0) N> struct bare<volatile T[N]> : bare<T> {};
template <class T, decltype(sizeof 0) N> struct bare<const volatile T[N]> : bare<const T> {};

template <Kind K, unsigned long long Width> struct made_of {
    static constexpr Kind kind = K;
    static constexpr unsigned long long width = Width;
};

template <class T, bool = __is_enum(T)> struct scalar : made_of<Struct, sizeof(T)> {};
template <class T> struct scalar<T, true> : scalar<__underlying_type(T)> {};
template <class T> struct scalar<T*, false> : made_of<Address, 8> {};
template <> struct scalar<bool> : made_of<Bool, 1> {};
template <> struct scalar<char> : made_of<Char, 1> {};
template <> struct scalar<signed char> : made_of<Signed, 1> {};
template <> struct scalar<short> : made_of<Signed, 2> {};
template <> struct scalar<int> : made_of<Signed, 4> {};
template <> struct scalar<long> : made_of<Signed, sizeof(long)> {};
template <> struct scalar<long long> : made_of<Signed, 8> {};
template <> struct scalar<unsigned char> : made_of<Unsigned, 1> {};
template <> struct scalar<unsigned short> : made_of<Unsigned, 2> {};
template <> struct scalar<unsigned> : made_of<Unsigned, 4> {};
template <> struct scalar<unsigned long> : made_of<Unsigned, sizeof(long)> {};
template <> struct scalar<unsigned long long> : made_of<Unsigned, 8> {};
template <> struct scalar<char16_t> : made_of<Unsigned, 2> {};
template <> struct scalar<char32_t> : made_of<Unsigned, 4> {};
template <> struct scalar<float> : made_of<Float, 4> {};
template <> struct scalar<double> : made_of<Float, 8> {};
template <> struct scalar<__half> : made_of<Half, 2> {};
template <> struct scalar<__nv_bfloat16> : made_of<Bfloat16, 2> {};

// Vectors and complex numbers are known by their members, because their names vary with the library and its version.
template <class T, class = void> struct lanes_from_w { static constexpr int value = 0; };
template <class T, class = void> struct lanes_from_z { static constexpr int value = 0; };
template <class T, class = void> struct lanes_from_y { static constexpr int value = 0; };
template <class T> struct lanes_from_w<T, typename only_if<same<decltype(T::x), decltype(T::w)>::value>::type> {
    static constexpr int value = 1;
};
template <class T> struct lanes_from_z<T, typename only_if<same<decltype(T::x), decltype(T::z)>::value>::type> {
    static constexpr int value = 1 + lanes_from_w<T>::value;
};
template <class T> struct lanes_from_y<T, typename only_if<same<decltype(T::x), decltype(T::y)>::value>::type> {
    static constexpr int value = 1 + lanes_from_z<T>::value;
};

template <class T, class = void> struct vector : scalar<T> {};
template <class T>
struct vector<T, typename only_if<scalar<decltype(T::x)>::kind < Complex &&
                                  sizeof(T) == sizeof(T::x) * (1 + lanes_from_y<T>::value)>::type>
    : scalar<decltype(T::x)> {};

template <class T, class = void> struct component : vector<T> {};
template <class T>
struct component<T, typename only_if<scalar<decltype(instance<const T>().imag())>::kind == Float &&
                                     sizeof(T) == 2 * sizeof(instance<const T>().real())>::type>
    : made_of<Complex, sizeof(T)> {};

// What has no size, such as an incomplete struct, counts as void.
template <class T, bool IsPointer, class = void> struct object {
    using type = integers<Void, 1, 1, 1, bare<T>::is_const, IsPointer>;
};
template <class T, bool IsPointer> struct object<T, IsPointer, typename only_if<sizeof(T[1]) != 0>::type> {
    using part = component<typename bare<T>::type>;
    using type = integers<part::kind, part::width, sizeof(T), alignof(T), bare<T>::is_const, IsPointer>;
};

template <class T> struct parameter : object<T, false> {};
template <class T> struct parameter<T*> : object<T, true> {};
template <class T> struct parameter<T* __restrict__> : object<T, true> {};
template <class T> struct parameter<T&> {
    static_assert(sizeof(T*) == 0, "a kernel cannot take a reference: pass a pointer or a value");
};

template <class... Lists> struct join { using type = integers<>; };
template <class List> struct join<List> { using type = List; };
template <unsigned long long... A, unsigned long long... B, class... Rest>
struct join<integers<A...>, integers<B...>, Rest...> : join<integers<A..., B...>, Rest...> {};

template <class... P> typename join<typename parameter<P>::type...>::type parameters(void (*)(P...));

}  // namespace types

template <class Kernel> using describe_kernel = decltype(types::parameters(types::instance<Kernel>()));
template <class Variable> using describe_variable = typename types::object<Variable, false>::type;

}  // namespace aiogpu
