//! The branches that work on each token alone.

mod dense;
mod experts;
mod own_input;

pub use dense::FeedForward;
pub use experts::{ExpertActivation, ExpertLinear, ExpertLoad, ExpertShare, Experts, Gated, LoadTotals, Router};
pub use own_input::{OwnInput, OwnInputs};
