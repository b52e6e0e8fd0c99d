//! Each kernel's push constants. A test holds every field to the name, type and offset that the SPIR-V gives it. What
//! the fields mean is said beside them in the shaders.

use bytemuck::{Pod, Zeroable};
use vkinfer_model::Limits;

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
        epilogue: u32, bias_terms: u32, codebook_start: u32, first_group: u32, added_share: f32,
        emit: u32, split_spans: u32, epsilon: f32, inverse_columns: f32,
    }
    Quantize for ["quantize"] {
        vectors: u32, pitch: u32, stride: u32, column: u32, list_stride: u32, epsilon: f32, subtracts_mean: u32,
        has_bias: u32, split_heads: u32, head_vectors: u32, weighed_choices: u32, clamp: Clamp,
    }
    Clamp for [] { has_limits: u32, least: f32, greatest: f32 }
    Rowwise for ["rowwise"] {
        size: u32, lists_rows: u32, a_stride: u32, a_column: u32, b_stride: u32, b_column: u32,
        c_stride: u32, c_column: u32, stride: u32, column: u32,
        subtracts_mean: u32, has_bias: u32, streams: u32, epsilon: f32, least: f32, greatest: f32,
    }
    GatedNorm for ["gated_norm"] {
        vectors: u32, pitch: u32, run_vectors: u32, stride: u32, column: u32,
        extras_stride: u32, extras_column: u32, epsilon: f32,
    }
    Combine for ["combine"] {
        vectors: u32, pitch: u32, used: u32, has_dense: u32,
        input_norm: u32, dense_norm: u32, sum_norm: u32, factor_place: u32,
        emit: u32, replaces: u32, epsilon: f32, scale: f32, is_weighted: u32,
    }
    Halves for ["halves"] { vectors: u32, largest_half: f32 }
    SumRanks for ["sum_ranks"] { vectors: u32, first_slot: u32, slot_stride: u32, ranks: u32, scale: f32 }
    CopyRows for ["copy"] { vectors: u32 }

    RopeShape for [] {
        query_heads: u32, kv_heads: u32, turning_pairs: u32, halves: u32, stride: u32,
        queries_start: u32, query_stride: u32, keys_start: u32, values_start: u32, gates_start: u32, gate_stride: u32,
        normalizes_values: u32, ring_pages: u32, position_offset: u32,
        period: u32, period_offset: u32, growth: f32, epsilon: f32, magnitude: f32, query_scale: f32,
    }
    Rope for ["rope"] { shape: RopeShape, first_head: u32, end_head: u32, kept_gates_start: u32 }
    FusedAttention for ["attend.fused"] {
        shape: RopeShape, window: u32, new_parts: u32, merged_groups: u32, pitch: u32, has_sinks: u32, score_cap: f32,
    }
    Attention for ["attend.fp32", "attend.coopmat", "attend.fragments", "attend.emulated"] {
        query_heads: u32, kv_heads: u32, first_row_group: u32, window: u32, ring_pages: u32,
        ahead: u32, score_cap: f32, latent_scale: f32, growth: f32, period: u32,
    }
    Merge for ["merge"] {
        vectors: u32, pitch: u32, most_parts: u32, window: u32, has_sinks: u32, gates_start: u32,
        ahead: u32, slot_heads: u32, clamp: Clamp,
    }
    LinearAttention for ["convolve", "delta_rule", "state_space"] {
        key_heads: u32, value_heads: u32, taps: u32, channels: u32,
        projected_stride: u32, convolved_vectors: u32, epsilon: f32, group: u32, rate_run: u32, value_size: u32,
    }
    ShortConvolution for ["short_convolution"] {
        channels: u32, taps: u32, dilation: u32, stride: u32, column: u32,
        is_gated: u32, input_gates: u32, result_gates: u32,
    }

    RouterShape for [] {
        experts: u32, used: u32, stride: u32, has_scales: u32, sharpness: f32, scale: f32, dense_scale: f32,
        is_plain: u32, is_sigmoid: u32, normalizes: u32, has_bias: u32, groups: u32, groups_used: u32,
    }
    SplitHeads for ["split_heads"] { heads: u32, tile_slots: u32 }
    Route for ["route"] { shape: RouterShape, alone: u32 }
    RouteNormalize for ["route_normalize"] { shape: RouterShape, vectors: u32 }
    Group for ["group"] { experts: u32, used: u32, tile_bits: u32 }
    KeepHits for ["keep_hits"] { not_cached: u32 }
    FillMisses for ["fill_misses"] { vectors: u32, used: u32, not_cached: u32 }

    TopK for ["top_k"] { vocabulary: u32, room: u32 }
    Stream for ["stream"] { rounds: u32 }
    Peak for ["peak"] { rounds: u32, seed: f32 }
}

impl From<Option<Limits>> for Clamp {
    fn from(limits: Option<Limits>) -> Clamp {
        limits.map_or_else(Clamp::default, |[least, greatest]| Clamp { has_limits: 1, least, greatest })
    }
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
