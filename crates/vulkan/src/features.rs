//! The optional features that kernels use: asking for them, and switching them on.

use std::ffi::CStr;

use ash::{ext, khr, vk};

use crate::Card;
use crate::kernels::Features;

/// One structure for each extension.
#[derive(Default)]
pub(crate) struct Switches {
    dot: vk::PhysicalDeviceShaderIntegerDotProductFeatures<'static>,
    halves: vk::PhysicalDeviceShaderFloat16Int8Features<'static>,
    subgroups: vk::PhysicalDeviceSubgroupSizeControlFeatures<'static>,
    memory_model: vk::PhysicalDeviceVulkanMemoryModelFeatures<'static>,
    matrices: vk::PhysicalDeviceCooperativeMatrixFeaturesKHR<'static>,
    statistics: vk::PhysicalDevicePipelineExecutablePropertiesFeaturesKHR<'static>,
}

const EXTENSIONS: [&CStr; 6] = [
    khr::shader_integer_dot_product::NAME,
    khr::shader_float16_int8::NAME,
    ext::subgroup_size_control::NAME,
    khr::vulkan_memory_model::NAME,
    khr::cooperative_matrix::NAME,
    khr::pipeline_executable_properties::NAME,
];

impl Switches {
    /// Chains the structures whose entries in `chosen` are set, in the order of [`EXTENSIONS`].
    fn chain(&mut self, chosen: [bool; 6]) -> vk::PhysicalDeviceFeatures2<'_> {
        let Switches { dot, halves, subgroups, memory_model, matrices, statistics } = self;
        let all: [&mut dyn vk::ExtendsPhysicalDeviceFeatures2; 6] =
            [dot, halves, subgroups, memory_model, matrices, statistics];
        let chosen = all.into_iter().zip(chosen).filter(|(_, chosen)| *chosen);
        chosen.fold(vk::PhysicalDeviceFeatures2::default(), |chain, (next, _)| chain.push_next(next))
    }

    /// What to open a device with, for these features and perhaps the compiler's statistics.
    pub fn enable(
        &mut self,
        features: &Features,
        statistics: bool,
    ) -> (Vec<&'static CStr>, vk::PhysicalDeviceFeatures2<'_>) {
        self.dot.shader_integer_dot_product = vk::TRUE;
        self.halves.shader_float16 = vk::TRUE;
        self.subgroups.compute_full_subgroups = vk::TRUE;
        self.memory_model.vulkan_memory_model = vk::TRUE;
        // Once the memory model is on, every kernel's atomics need this.
        self.memory_model.vulkan_memory_model_device_scope = vk::TRUE;
        self.matrices.cooperative_matrix = vk::TRUE;
        self.statistics.pipeline_executable_info = vk::TRUE;
        let matrices = features.matrices.is_some();
        let chosen =
            [features.integer_dot, features.fp16, features.full_subgroups.is_some(), matrices, matrices, statistics];
        (
            EXTENSIONS.into_iter().zip(chosen).filter_map(|(name, chosen)| chosen.then_some(name)).collect(),
            self.chain(chosen),
        )
    }
}

pub(crate) fn query(card: &Card, dot_is_accelerated: bool) -> Features {
    let mut offered = Switches::default();
    let mut chain = offered.chain(EXTENSIONS.map(|name| card.has(name)));
    // SAFETY: the device has Vulkan 1.1, and each chained structure belongs to an extension that it offers.
    unsafe { card.instance.raw.get_physical_device_features2(card.handle, &mut chain) };
    let [integer_dot, fp16, full_subgroups, memory_model, matrices] = [
        offered.dot.shader_integer_dot_product,
        offered.halves.shader_float16,
        offered.subgroups.compute_full_subgroups,
        offered.memory_model.vulkan_memory_model & offered.memory_model.vulkan_memory_model_device_scope,
        offered.matrices.cooperative_matrix,
    ]
    .map(|flag| flag == vk::TRUE);
    // MoltenVK promises full subgroups of one size, and may run another.
    let full_subgroups = full_subgroups && !card.has(khr::portability_subset::NAME);
    Features {
        integer_dot,
        fast_integer_dot: integer_dot && dot_is_accelerated,
        fp16,
        full_subgroups: full_subgroups.then_some(card.subgroup_size as usize),
        matrices: (fp16 && full_subgroups && memory_model && matrices)
            .then(|| largest_shape(&matrix_shapes(card)))
            .flatten()
            // Lavapipe crashes on its 8 by 8 matrices where `LP_NATIVE_VECTOR_WIDTH` gives it 16 lanes.
            .filter(|[_, n, _]| !card.features.software || *n == card.subgroup_size as usize),
        ..card.features
    }
}

fn matrix_shapes(card: &Card) -> Vec<vk::CooperativeMatrixPropertiesKHR<'_>> {
    let functions = khr::cooperative_matrix::Instance::new(&card.instance.entry, &card.instance.raw);
    // SAFETY: the card offers the extension.
    let shapes = unsafe { functions.get_physical_device_cooperative_matrix_properties(card.handle) };
    shapes
        .unwrap_or_default()
        .into_iter()
        .map(|shape| vk::CooperativeMatrixPropertiesKHR { _marker: Default::default(), ..shape })
        .collect()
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
