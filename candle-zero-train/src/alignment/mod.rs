//! Training for an objective other than the labels' cross-entropy: preferences, a teacher, or rewards.
//!
//! | Module | Its job |
//! | --- | --- |
//! | `settings` | What the user asks for, and the [`Objective`](candle_zero_models::Objective) that follows |
//! | `prepared` | Opens and checks the other models that a run needs |
//! | `frozen` | The reference or the teacher, and the cache of a reference's log-probabilities |
//! | `aligner` | One step or evaluation, with what it needs to know of the whole step first |
//! | `rollout` | GRPO's sampling and advantages |
//! | `rewards`, `program` | What scores a completion |

mod aligner;
mod final_answer;
mod frozen;
mod prepared;
mod program;
mod rewards;
mod rollout;
mod settings;

pub use aligner::{Aligner, Example};
pub use prepared::Prepared;
pub use rewards::{Completion, Reward};
pub use settings::{Alignment, LossType, ObjectiveKind, OwnLoss, ScaleRewards};
