//! The compute type and loss scaling.

use candle_core::DType;
use candle_zero::LossScaling;

use super::file::{File, Outcome};
use crate::TrainConfig;

const FP16: &str = "fp16.enabled";
const BF16: &str = "bf16.enabled";

pub(super) fn apply(file: &mut File, config: &mut TrainConfig) -> Result<(), String> {
    let [fp16, bf16] = [FP16, BF16].map(|key| file.switch(key) == Some(true));
    let is_left_to_flags =
        file.winner(BF16).is_some() || file.is_auto(BF16) || (file.is_auto(FP16) && file.peek(BF16).is_none());
    match (fp16, bf16) {
        (true, true) => return Err(format!("`{FP16}` and `{BF16}` cannot both be true")),
        (true, _) if config.on_gpu => config.zero.dtype = DType::F16,
        (_, true) if config.on_gpu => config.zero.dtype = DType::BF16,
        (true, _) | (_, true) => {
            file.note(if fp16 { FP16 } else { BF16 }, Outcome::NoEffect("the CPU computes in f32"))
        }
        _ if is_left_to_flags => {}
        _ => {
            if config.on_gpu {
                tracing::warn!(
                    "the DeepSpeed file enables neither fp16 nor bf16, so the run is in f32: --dtype bf16 is faster"
                );
            }
            config.zero.dtype = DType::F32;
        }
    }
    let by_file = (fp16 && file.flag("loss_scale").is_none()).then(LossScaling::default);
    config.zero.loss_scaling = config.zero.loss_scaling.or(by_file).map(|scaling| loss_scaling(file, scaling));
    let is_scaled = config.zero.loss_scaling.is_some();
    file.note_rest(
        "fp16",
        Outcome::NoEffect(if is_scaled { "the loss scale is fixed" } else { "the loss is not scaled" }),
    );
    Ok(())
}

fn loss_scaling(file: &mut File, mut scaling: LossScaling) -> LossScaling {
    if let Some(scale) = file.number("fp16.loss_scale").filter(|&scale| scale > 0.0) {
        scaling = LossScaling::fixed(scale);
    }
    if !scaling.dynamic {
        file.set("loss_scale", scaling.initial);
        return scaling;
    }
    scaling.initial = file.number("fp16.initial_scale_power").map_or(scaling.initial, f64::exp2);
    scaling.window = file.whole("fp16.loss_scale_window").map_or(scaling.window, |steps| steps as u32);
    scaling.hysteresis = file.whole("fp16.hysteresis").map_or(scaling.hysteresis, |steps| steps as u32);
    scaling.consecutive_hysteresis =
        file.switch("fp16.consecutive_hysteresis").unwrap_or(scaling.consecutive_hysteresis);
    scaling.minimum = file.number("fp16.min_loss_scale").unwrap_or(scaling.minimum);
    file.set("loss_scale", "dynamic");
    file.set("initial_scale_power", scaling.initial.log2() as i64);
    file.set("loss_scale_window", scaling.window);
    file.set("hysteresis", scaling.hysteresis);
    file.set("consecutive_hysteresis", scaling.consecutive_hysteresis);
    file.set("min_loss_scale", scaling.minimum);
    scaling
}
