# shellcheck shell=bash
# Which software Vulkan driver the tests use. The test scripts source this from the top of the checkout.

has_manifest() { compgen -G "/usr/share/vulkan/$1" >/dev/null || compgen -G "/etc/vulkan/$1" >/dev/null; }

# The distribution's drivers and validation layer.
install_system_vulkan() {
    if has_manifest 'icd.d/*.json' && has_manifest 'explicit_layer.d/*validation*.json'; then
        return
    fi
    echo "installing a software Vulkan driver and the validation layer" >&2
    if command -v apt-get >/dev/null; then
        apt_install libvulkan1 mesa-vulkan-drivers vulkan-validationlayers
    elif command -v dnf >/dev/null; then
        as_root dnf install -y vulkan-loader mesa-vulkan-drivers vulkan-validation-layers
    elif command -v pacman >/dev/null; then
        as_root pacman -S --needed --noconfirm vulkan-icd-loader vulkan-swrast vulkan-validation-layers
    else
        echo "no known package manager: tests that need what is missing will be reported as ignored" >&2
    fi
}

# Prints a Vulkan manifest ($2) with another library ($1).
with_library() { sed -E "s|\"library_path\": *\"[^\"]*\"|\"library_path\": \"$1\"|" "$2"; }

# conda-forge's Mesa has cooperative matrices, and compiles kernels two to four times as fast as Debian 12's.
install_recent_mesa() {
    local mesa=$PWD/target/mesa
    [ -d "$mesa/lib" ] || micromamba create -y -q -p "$mesa" -c conda-forge mesa-lavapipe vulkan-validation-layers
    # The layer's manifest names its library without a path.
    mkdir -p "$mesa/layers"
    with_library "$mesa/lib/libVkLayer_khronos_validation.so" \
        "$mesa/share/vulkan/explicit_layer.d/VkLayer_khronos_validation.json" >"$mesa/layers/validation.json"

    local driver=$mesa/lib/libvulkan_lvp.so
    # With AVX-512, LLVM always uses gathers.
    if grep -w avx2 /proc/cpuinfo | grep -w bmi2 >/dev/null && ! grep -qw avx512f /proc/cpuinfo; then
        # A library that loads the driver comes before LLVM when the driver looks up a symbol.
        cc -shared -fPIC -Wall -Werror -o "$mesa/fast_gathers.so" scripts/fast_gathers.c \
            -L"$mesa/lib" -Wl,-rpath,"$mesa/lib",--no-as-needed -lvulkan_lvp
        driver=$mesa/fast_gathers.so
    fi
    with_library "$driver" "$mesa"/share/vulkan/icd.d/lvp_icd*.json >"$mesa/driver.json"
}

use_recent_mesa() {
    export VK_ICD_FILENAMES=$PWD/target/mesa/driver.json VK_LAYER_PATH=$PWD/target/mesa/layers
}

# Compiling kernels is most of a software driver's time. So all tests share one shader cache, though many have a cache
# folder of their own, and LLVM skips its optimisations.
export MESA_SHADER_CACHE_DIR=${MESA_SHADER_CACHE_DIR:-$PWD/target/mesa-cache} GALLIVM_PERF=${GALLIVM_PERF-nopt}
