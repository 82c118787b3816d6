//! The steps between a model's matrix products, other than attention.

mod activation;
mod backward;
mod delta_rule;
mod norm;
mod rope;
mod short_conv;
mod softmax;
mod strided;

pub use activation::{Activation, gate, gelu, softcap};
pub use backward::{CausalAttention, gate_backward};
pub use delta_rule::DeltaRule;
pub use norm::Norm;
pub use rope::{rotate, rotate_partial};
pub use short_conv::ShortConv;
pub use softmax::softmax;
pub use strided::Strided;

/// Values in a task. A single token's row is usually shorter, and stays on the calling thread.
const TASK_VALUES: usize = 1 << 14;
