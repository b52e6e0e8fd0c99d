//! The alternatives among which an [`EngineBuilder`](crate::EngineBuilder) chooses.

/// What the planner maximises.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Objective {
    /// The speed of one answer.
    #[default]
    Latency,
    /// The speed of reading a prompt.
    Prefill,
    /// Tokens per second in all, under many requests. The planner may then load several replicas.
    Throughput,
    /// The length of the context.
    Context,
}

/// How a model may be divided.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum SplitMode {
    /// In whatever way the planner finds fastest.
    #[default]
    Auto,
    /// Over at most one card, and the CPU.
    None,
    /// By layers only.
    Layer,
    /// As one tensor group, whose devices each hold a share of every layer.
    Tensor,
}

/// How the cache holds keys and values.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum CacheFormat {
    /// Half-precision floats.
    #[default]
    F16,
    /// Bytes with a scale for every 32: 53% of the memory, for a little accuracy.
    Q8_0,
}
