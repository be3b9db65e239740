//! How `generate` and `chat` choose each token.

use candle_core::Result;
use candle_zero_models::Draw;
use clap::Args;

#[derive(Args)]
pub struct DrawFlags {
    /// Sample, with the logits divided by this; 0 takes the likeliest token
    #[arg(long, value_name = "X", default_value_t = 0.0)]
    temperature: f32,
    /// Sample among so many of the likeliest tokens [default: all]
    #[arg(long, value_name = "N")]
    top_k: Option<u32>,
    /// Sample among the likeliest tokens that have this share of the probability [default: 1]
    #[arg(long, value_name = "SHARE")]
    top_p: Option<f32>,
    /// Keys the samples, with the number of each row or turn
    #[arg(long, default_value_t = 42)]
    pub seed: u64,
}

impl DrawFlags {
    pub fn draw(&self) -> Result<Draw> {
        let draw =
            Draw { temperature: self.temperature, top_p: self.top_p.unwrap_or(1.0), top_k: self.top_k.unwrap_or(0) };
        draw.check()?;
        if draw.temperature == 0.0 && draw != Draw::GREEDY {
            tracing::warn!("--top-k and --top-p have no effect: without --temperature, the likeliest token is taken");
        }
        Ok(draw)
    }
}
