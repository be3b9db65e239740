//! The branches in which tokens see each other.

mod attended;
mod attention;
mod cross_attention;
mod delta_rule;
mod exchange;
mod gated_attention;
mod latent_attention;
mod relative_bias;
mod rwkv;
mod shared_attention;

pub use attended::Heads;
pub use attention::Attention;
pub use cross_attention::CrossAttention;
pub use delta_rule::DeltaRule;
pub use gated_attention::GatedAttention;
pub use latent_attention::LatentAttention;
pub use relative_bias::RelativeBias;
pub use rwkv::{Blends, ChannelMixing, TimeMixing};
pub use shared_attention::{OwnKeys, SharedAttention};
