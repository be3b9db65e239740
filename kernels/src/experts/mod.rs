//! The parts of a mixture of experts. On a GPU none of them waits for the host.
//!
//! ```text
//! logits -> Router -> Routes -> Dispatch: spread -> multiply -> activation -> multiply -> combine
//! ```

mod clamped_gate;
mod dispatch;
mod grouped;
#[cfg(feature = "cuda")]
mod grouped_cuda;
mod router;
pub(crate) mod twin;

pub use clamped_gate::ClampedGate;
pub use dispatch::Dispatch;
pub use router::{Router, Routes};
