//! The branches in which tokens see each other.

mod attended;
mod attention;
mod cross_attention;
mod exchange;
mod relative_bias;
mod rwkv;

pub use attended::Heads;
pub use attention::Attention;
pub use cross_attention::CrossAttention;
pub use relative_bias::RelativeBias;
pub use rwkv::{Blends, ChannelMixing, TimeMixing};
