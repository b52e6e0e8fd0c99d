//! The optional features that kernels use: asking for them, and switching them on.

use ash::vk;
use vulkano::VulkanObject;
use vulkano::device::physical::{PhysicalDevice, SubgroupFeatures};
use vulkano::device::{DeviceExtensions, DeviceFeatures};

use crate::kernels::Features;

/// What to open a device with, so that it can run kernels for these features.
pub(crate) fn switches(features: &Features) -> (DeviceExtensions, DeviceFeatures) {
    let (full_subgroups, matrices) = (features.full_subgroups.is_some(), features.matrices.is_some());
    let extensions = DeviceExtensions {
        khr_shader_integer_dot_product: features.integer_dot,
        khr_shader_float16_int8: features.fp16,
        ext_subgroup_size_control: full_subgroups,
        khr_vulkan_memory_model: matrices,
        khr_cooperative_matrix: matrices,
        ..DeviceExtensions::empty()
    };
    let features = DeviceFeatures {
        shader_integer_dot_product: features.integer_dot,
        shader_float16: features.fp16,
        compute_full_subgroups: full_subgroups,
        vulkan_memory_model: matrices,
        // Once the memory model is on, every kernel's atomics need this.
        vulkan_memory_model_device_scope: matrices,
        cooperative_matrix: matrices,
        ..DeviceFeatures::empty()
    };
    (extensions, features)
}

/// Fills in all that depends on an extension. `extensions` are those that may be used.
pub(crate) fn query(physical: &PhysicalDevice, extensions: &DeviceExtensions, basic: Features) -> Features {
    let (offered, properties) = (physical.supported_features(), physical.properties());
    let subgroup = properties.subgroup_size.unwrap_or(0) as usize;
    let integer_dot = extensions.khr_shader_integer_dot_product && offered.shader_integer_dot_product;
    let fp16 = extensions.khr_shader_float16_int8 && offered.shader_float16;
    // MoltenVK promises full subgroups of one size, and may run another.
    let full_subgroups =
        extensions.ext_subgroup_size_control && offered.compute_full_subgroups && !extensions.khr_portability_subset;
    let memory_model =
        extensions.khr_vulkan_memory_model && offered.vulkan_memory_model && offered.vulkan_memory_model_device_scope;
    let has_matrices = extensions.khr_cooperative_matrix && offered.cooperative_matrix;
    let matrices = has_matrices && fp16 && full_subgroups && memory_model;
    let matrices = matrices.then(|| largest_shape(&matrix_shapes(physical))).flatten();
    // `subgroup_supported_operations` is the same from Vulkan 1.2 on, and unset before.
    let operations = properties.supported_operations.unwrap_or_default();
    Features {
        integer_dot,
        fast_integer_dot: integer_dot && properties.integer_dot_product4x8_bit_packed_signed_accelerated == Some(true),
        fp16,
        full_subgroups: full_subgroups.then_some(subgroup),
        subgroup_operations: full_subgroups
            && operations.contains(SubgroupFeatures::ARITHMETIC | SubgroupFeatures::SHUFFLE),
        // Lavapipe crashes on its 8 by 8 matrices where `LP_NATIVE_VECTOR_WIDTH` gives it 16 lanes.
        matrices: matrices.filter(|[_, n, _]| !basic.software || *n == subgroup),
        ..basic
    }
}

/// `vulkano` has no call for these.
fn matrix_shapes(physical: &PhysicalDevice) -> Vec<vk::CooperativeMatrixPropertiesKHR<'static>> {
    if !physical.supported_extensions().khr_cooperative_matrix {
        return Vec::new();
    }
    let list = physical.instance().fns().khr_cooperative_matrix.get_physical_device_cooperative_matrix_properties_khr;
    let (mut count, mut shapes) = (0, Vec::new());
    // SAFETY: the card offers the extension. The first call gives the count, and the second has room for that many.
    let listed = unsafe {
        list(physical.handle(), &mut count, std::ptr::null_mut()).result().and_then(|()| {
            shapes.resize(count as usize, Default::default());
            list(physical.handle(), &mut count, shapes.as_mut_ptr()).result()
        })
    };
    shapes.truncate(listed.map_or(0, |()| count as usize));
    shapes
}

/// Of the shapes that the kernels can use: halves in, floats out, so that sums cannot overflow.
fn largest_shape(shapes: &[vk::CooperativeMatrixPropertiesKHR]) -> Option<[usize; 3]> {
    use vk::ComponentTypeKHR as Type;
    let usable = shapes.iter().filter(|shape| {
        [shape.a_type, shape.b_type, shape.c_type, shape.result_type]
            == [Type::FLOAT16, Type::FLOAT16, Type::FLOAT32, Type::FLOAT32]
            && shape.scope == vk::ScopeKHR::SUBGROUP
            && shape.saturating_accumulation == vk::FALSE
    });
    let sizes = usable.map(|shape| [shape.m_size, shape.n_size, shape.k_size].map(|size| size as usize));
    sizes.filter(|[m, n, k]| matches!((m, n, k), (8 | 16, 8 | 16, 8 | 16 | 32))).max_by_key(|[m, n, k]| m * n * k)
}

#[cfg(test)]
mod tests {
    use vk::ComponentTypeKHR as Type;

    use super::*;

    #[test]
    fn the_largest_shape_with_float_sums_is_taken() {
        let shape = |[m_size, n_size, k_size]: [u32; 3], inputs, sums| vk::CooperativeMatrixPropertiesKHR {
            m_size,
            n_size,
            k_size,
            a_type: inputs,
            b_type: inputs,
            c_type: sums,
            result_type: sums,
            scope: vk::ScopeKHR::SUBGROUP,
            ..Default::default()
        };
        let shapes = [
            shape([16, 16, 32], Type::SINT8, Type::SINT32),
            shape([16, 16, 16], Type::FLOAT16, Type::FLOAT16),
            shape([32, 32, 8], Type::FLOAT16, Type::FLOAT32),
            shape([16, 8, 16], Type::FLOAT16, Type::FLOAT32),
            shape([16, 8, 8], Type::FLOAT16, Type::FLOAT32),
        ];
        assert_eq!((largest_shape(&shapes), largest_shape(&shapes[..3])), (Some([16, 8, 16]), None));
    }
}
