// AES-128 (FIPS 197) in counter mode (SP 800-38A). Its table lookups depend on the key, so it is not constant-time.

typedef unsigned char byte;

// Byte `r + 4 * c` is row r of column c.
struct alignas(16) Block {
    byte at[16];
};

// Multiplies by x in AES's field.
__device__ byte times_x(byte b) { return b << 1 ^ (b >> 7) * 0x1b; }

__device__ Block encrypt(Block state, const byte* sbox, const byte* round_keys) {
    for (int round = 0; round < 10; round++) {
        const Block before = state;
        const byte* key = round_keys + 16 * round;
        // AddRoundKey, SubBytes and ShiftRows. Row r moves left by r columns, so byte i comes from byte 5i.
        for (int i = 0; i < 16; i++) state.at[i] = sbox[before.at[5 * i % 16] ^ key[5 * i % 16]];
        if (round == 9) break;
        for (int c = 0; c < 16; c += 4) {  // MixColumns
            const byte a[4] = {state.at[c], state.at[c + 1], state.at[c + 2], state.at[c + 3]};
            for (int r = 0; r < 4; r++) state.at[c + r] ^= a[0] ^ a[1] ^ a[2] ^ a[3] ^ times_x(a[r] ^ a[(r + 1) % 4]);
        }
    }
    for (int i = 0; i < 16; i++) state.at[i] ^= round_keys[160 + i];
    return state;
}

// `tables` is the S-box and then the round keys. The first counter block is `nonce` and then `counter`, big-endian.
// A grid of any size will do. `input` and `output` are aligned to 16 bytes, as whole arrays are.
extern "C" __global__ void aes_ctr(const byte* tables, unsigned long long nonce, unsigned long long counter,
                                   const byte* input, byte* output, long long size) {
    for (long long n = blockIdx.x * blockDim.x + threadIdx.x; 16 * n < size; n += gridDim.x * blockDim.x) {
        const unsigned long long low = counter + n, high = nonce + (low < counter);
        Block block;
        for (int i = 0; i < 8; i++) block.at[7 - i] = high >> 8 * i, block.at[15 - i] = low >> 8 * i;
        block = encrypt(block, tables, tables + 256);

        // A small record is read across the bus, where one wide access costs as much as a narrow one.
        const long long left = size - 16 * n;
        Block text = {};
        if (left >= 16) text = reinterpret_cast<const Block*>(input)[n];
        else for (int i = 0; i < 16; i++) text.at[i] = i < left ? input[16 * n + i] : 0;
        for (int i = 0; i < 16; i++) text.at[i] ^= block.at[i];
        if (left >= 16) reinterpret_cast<Block*>(output)[n] = text;
        else for (int i = 0; i < 16; i++) if (i < left) output[16 * n + i] = text.at[i];
    }
}
