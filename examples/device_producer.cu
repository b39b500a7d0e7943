// A control loop that never leaves the device: `plant` stands for a machine and its sensor, and `control` steers it.
#include <aiogpu/resident.cuh>

// The resident's workload, a proportional-integral controller.
__global__ void control(const double* measured, double target, double* integral, double* command) {
    double error = target - *measured;
    *integral += error;
    *command = 2 * error + 0.3 * *integral;
}

// The producer. At each tick it publishes a measurement, waits for the resident, and applies the command.
__global__ void plant(aiogpu::Signal data_ready, aiogpu::Signal result_ready, aiogpu::Signal tear_down,
                      volatile double* measured, const volatile double* command, double* history, int ticks) {
    double level = 0;
    for (int tick = 0; tick < ticks; tick++) {
        *measured = level;
        aiogpu::raise_data_ready(data_ready);
        // While this kernel runs, a module load in another thread can keep the resident away. So it waits only so long.
        for (const long long start = clock64(); aiogpu::iterations(result_ready) <= tick; __nanosleep(100))
            if (aiogpu::is_torn_down(tear_down) || clock64() - start > 5000000000) return;
        history[tick] = level += 0.05 * (*command - level);
    }
    aiogpu::raise_tear_down(tear_down);
}
