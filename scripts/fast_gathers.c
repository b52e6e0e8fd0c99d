// Makes Mesa's software driver compile for a processor with fast gathers. For AMD's, LLVM otherwise turns each gather
// into a branch for every lane, and the tests' kernels take much longer to compile. The driver still detects the
// vector instruction sets. The name brings BMI2 with it.
#include <stddef.h>

struct string_ref {
    const char *text;
    size_t len;
};

struct string_ref host_cpu_name(void) __asm__("_ZN4llvm3sys14getHostCPUNameEv"); // llvm::sys::getHostCPUName()

struct string_ref host_cpu_name(void) {
    return (struct string_ref){"skylake", sizeof "skylake" - 1};
}
