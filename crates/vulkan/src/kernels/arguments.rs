//! Each kernel's push constants. A test holds every field to the name, type and offset that the SPIR-V gives it. What
//! the fields mean is said beside them in the shaders.

use bytemuck::{Pod, Zeroable};

pub(super) trait Arguments: Pod {
    /// The modules that take them, without any format and family.
    const KERNELS: &[&str];

    fn are_for(module: &str) -> bool {
        Self::KERNELS
            .iter()
            .filter_map(|kernel| module.strip_prefix(kernel))
            .any(|rest| rest.is_empty() || rest.starts_with('.'))
    }
}

macro_rules! arguments {
    ($($name:ident for $kernels:tt { $($field:ident: $kind:ty),* $(,)? })*) => {
        $(
            #[repr(C)]
            #[derive(Clone, Copy, Default, Pod, Zeroable)]
            pub(super) struct $name { $(pub $field: $kind),* }

            impl Arguments for $name {
                const KERNELS: &[&str] = &$kernels;
            }

            #[cfg(test)]
            impl tests::Fields for $name {
                fn fields(_: &str, start: usize) -> Vec<tests::Field> {
                    [$(<$kind as tests::Fields>::fields(stringify!($field), start + std::mem::offset_of!($name, $field))),*].concat()
                }
            }
        )*

        /// The fields of each struct that claims a module.
        #[cfg(test)]
        fn fields_for(module: &str) -> Vec<Vec<tests::Field>> {
            use tests::Fields;
            [$($name::are_for(module).then(|| $name::fields("", 0))),*].into_iter().flatten().collect()
        }
    };
}

arguments! {
    Matmul for ["matmul", "matvec"] {
        rows: u32, tiles: u32, spans: u32, pitch: u32, stride: u32, column: u32,
        epilogue: u32, has_bias: u32, codebook_start: u32, first_group: u32, added_share: f32,
        emit: u32, split_spans: u32, epsilon: f32, inverse_columns: f32,
    }
    Quantize for ["quantize"] {
        vectors: u32, pitch: u32, stride: u32, list_stride: u32, epsilon: f32, subtracts_mean: u32, has_bias: u32,
    }
    GatedNorm for ["gated_norm"] {
        vectors: u32, pitch: u32, run_vectors: u32, stride: u32, column: u32,
        extras_stride: u32, extras_column: u32, epsilon: f32,
    }
    Combine for ["combine"] {
        vectors: u32, pitch: u32, used: u32, has_dense: u32,
        input_norm: u32, dense_norm: u32, sum_norm: u32, factor_place: u32,
        emit: u32, replaces: u32, epsilon: f32, scale: f32,
    }
    CopyRows for ["copy"] { vectors: u32 }

    RopeShape for [] {
        query_heads: u32, kv_heads: u32, turning_pairs: u32, halves: u32, stride: u32, values_start: u32,
        query_stride: u32, normalizes_values: u32, ring_pages: u32, position_offset: u32,
        period: u32, growth: f32, epsilon: f32, magnitude: f32, query_scale: f32,
    }
    Rope for ["rope"] { shape: RopeShape, all_heads: u32, gates_start: u32 }
    FusedAttention for ["attend.fused"] {
        shape: RopeShape, window: u32, new_parts: u32, merged_groups: u32, pitch: u32, has_sinks: u32,
    }
    Attention for ["attend.fp32", "attend.coopmat", "attend.fragments", "attend.emulated"] {
        query_heads: u32, kv_heads: u32, first_row_group: u32, window: u32, ring_pages: u32,
    }
    Merge for ["merge"] { vectors: u32, pitch: u32, most_parts: u32, window: u32, has_sinks: u32, gates_start: u32 }
    DeltaNet for ["convolve", "delta_rule"] {
        key_heads: u32, value_heads: u32, taps: u32, channels: u32,
        projected_stride: u32, convolved_vectors: u32, epsilon: f32,
    }

    RouterShape for [] { experts: u32, used: u32, stride: u32, has_scales: u32, sharpness: f32 }
    Route for ["route"] { shape: RouterShape, alone: u32 }
    RouteNormalize for ["route_normalize"] { shape: RouterShape, vectors: u32 }
    Group for ["group"] { experts: u32, used: u32, tile_bits: u32 }

    TopK for ["top_k"] { vocabulary: u32, room: u32 }
    Stream for ["stream"] { rounds: u32 }
    Peak for ["peak"] { rounds: u32, seed: f32 }
}

/// For a kernel that has no push constants.
impl Arguments for () {
    const KERNELS: &[&str] = &["probe"];
}

#[cfg(test)]
mod tests {
    use vulkano::shader::reflect;
    use vulkano::shader::spirv::{Decoration, Id, Instruction, Spirv, StorageClass};

    use super::*;

    /// Its name, its type and its offset.
    pub type Field = (String, &'static str, usize);

    pub trait Fields {
        /// A struct within another is flattened, as the shaders' `KERNEL_ARGUMENTS` is.
        fn fields(name: &str, start: usize) -> Vec<Field>;
    }

    impl Fields for u32 {
        fn fields(name: &str, start: usize) -> Vec<Field> {
            vec![(name.into(), "uint", start)]
        }
    }

    impl Fields for f32 {
        fn fields(name: &str, start: usize) -> Vec<Field> {
            vec![(name.into(), "float", start)]
        }
    }

    fn push_constants(spirv: &Spirv) -> Option<Vec<Field>> {
        let block = spirv.types().iter().find_map(|instruction| match *instruction {
            Instruction::TypePointer { storage_class: StorageClass::PushConstant, ty, .. } => Some(spirv.id(ty)),
            _ => None,
        })?;
        let Instruction::TypeStruct { member_types, .. } = block.instruction() else { panic!("it is no block") };
        let kind = |id: Id| match spirv.id(id).instruction() {
            Instruction::TypeInt { width: 32, signedness: 0, .. } => "uint",
            Instruction::TypeFloat { width: 32, .. } => "float",
            other => panic!("{other:?}"),
        };
        let mut fields = Vec::from_iter(member_types.iter().map(|&id| (String::new(), kind(id), usize::MAX)));
        for (field, member) in fields.iter_mut().zip(block.members()) {
            for instruction in member.names().iter().chain(member.decorations()) {
                match instruction {
                    Instruction::MemberName { name, .. } => field.0 = name.clone(),
                    Instruction::MemberDecorate { decoration: Decoration::Offset { byte_offset }, .. } => {
                        field.2 = *byte_offset as usize;
                    }
                    _ => {}
                }
            }
        }
        Some(fields)
    }

    #[test]
    fn every_module_has_one_struct_with_its_fields() {
        for module in vkinfer_shaders::MODULES {
            let mut spirv = Spirv::new(&module.code()).unwrap();
            let declared = push_constants(&spirv);
            assert_eq!(<()>::are_for(module.name), declared.is_none(), "{}", module.name);
            assert_eq!(fields_for(module.name), Vec::from_iter(declared), "{}", module.name);

            // `vulkano` does this to each module that a card loads, and no software driver loads those for tensor cores.
            spirv.apply_specialization(&Default::default());
            let (_, entry_point) = reflect::entry_points(&spirv).next().unwrap();
            for (&(_, binding), needs) in &entry_point.descriptor_binding_requirements {
                let is_written = needs.descriptors.values().any(|descriptor| !descriptor.memory_write.is_empty());
                assert!(!is_written || module.writes >> binding & 1 == 1, "{} writes {binding}", module.name);
            }
        }
    }
}
