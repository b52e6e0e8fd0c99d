//! Chooses an instruction set at run time.

use vkinfer_model::Fault;

use super::Simd;
#[cfg(target_arch = "x86_64")]
use super::{avx2, avx512};

/// An instruction set that this CPU has.
#[derive(Clone, Copy, Debug)]
pub enum Isa {
    #[cfg(target_arch = "x86_64")]
    Avx512(avx512::Avx512),
    #[cfg(target_arch = "x86_64")]
    AvxVnni(avx2::Avx2<{ avx2::VNNI }>),
    #[cfg(target_arch = "x86_64")]
    Avx2(avx2::Avx2<{ avx2::PLAIN }>),
    #[cfg(target_arch = "aarch64")]
    Neon(super::neon::Neon),
    Portable(super::portable::Portable),
}

/// Evaluates `$body` with `$simd` naming the set's proof.
macro_rules! with_simd {
    ($isa:expr, $simd:ident => $body:expr) => {
        match $isa {
            #[cfg(target_arch = "x86_64")]
            $crate::Isa::Avx512($simd) => $body,
            #[cfg(target_arch = "x86_64")]
            $crate::Isa::AvxVnni($simd) => $body,
            #[cfg(target_arch = "x86_64")]
            $crate::Isa::Avx2($simd) => $body,
            #[cfg(target_arch = "aarch64")]
            $crate::Isa::Neon($simd) => $body,
            $crate::Isa::Portable($simd) => $body,
        }
    };
}
pub(crate) use with_simd;

impl Isa {
    /// Fastest first, and never empty.
    pub fn available() -> Vec<Isa> {
        let mut sets = Vec::new();
        #[cfg(target_arch = "x86_64")]
        {
            sets.extend(avx512::Avx512::detect().map(Isa::Avx512));
            sets.extend(avx2::Avx2::detect().map(Isa::AvxVnni));
            sets.extend(avx2::Avx2::detect().map(Isa::Avx2));
        }
        #[cfg(target_arch = "aarch64")]
        sets.extend(super::neon::Neon::detect().map(Isa::Neon));
        sets.push(Isa::Portable(super::portable::Portable));
        sets
    }

    pub fn best() -> Isa {
        Isa::available()[0]
    }

    /// The one that `VKINFER_CPU` names, or else the best.
    pub fn chosen() -> Result<Isa, Fault> {
        let Some(name) = std::env::var("VKINFER_CPU").ok().filter(|name| !name.is_empty()) else {
            return Ok(Isa::best());
        };
        let (sets, plain) = (Isa::available(), |name: &str| name.replace(['-', '_'], "").to_lowercase());
        sets.iter().copied().find(|isa| plain(isa.name()) == plain(&name)).ok_or_else(|| {
            let names = Vec::from_iter(sets.iter().map(|isa| isa.name())).join(", ");
            Fault::Device(format!("VKINFER_CPU is {name:?}, and this CPU has {names}"))
        })
    }

    pub fn name(self) -> &'static str {
        match self {
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512(_) => "AVX-512",
            #[cfg(target_arch = "x86_64")]
            Isa::AvxVnni(_) => "AVX-VNNI",
            #[cfg(target_arch = "x86_64")]
            Isa::Avx2(_) => "AVX2",
            #[cfg(target_arch = "aarch64")]
            Isa::Neon(_) => "NEON",
            Isa::Portable(_) => "portable",
        }
    }

    /// This set, or a narrower one if its vectors do not divide a head of this size, which is a multiple of 8.
    pub(crate) fn for_heads(self, size: usize) -> Isa {
        fn lanes<S: Simd>(_: S) -> usize {
            S::LANES
        }
        let divides = |isa: &Isa| size.is_multiple_of(with_simd!(*isa, simd => lanes(simd)));
        Some(self).filter(divides).or_else(|| Isa::available().into_iter().find(divides)).unwrap_or(self)
    }
}
