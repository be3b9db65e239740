//! The learning rate's schedule.

use candle_zero::DeepSpeedSchedule::{Warmup, WarmupCosine, WarmupDecay};
use candle_zero::{Decay, DeepSpeedSchedule};

use super::file::{File, Outcome};
use super::optimizer::RATE;
use crate::TrainConfig;

const TYPE: &str = "scheduler.type";

fn param(name: &str) -> String {
    format!("scheduler.params.{name}")
}

pub(super) fn cycles_momentum(file: &File) -> bool {
    file.winner(TYPE).is_none()
        && file.peek(TYPE).is_some_and(|kind| kind == "OneCycle")
        && file.peek(&param("cycle_momentum")).is_none_or(|cycles| cycles == true)
}

pub(super) fn apply(file: &mut File, config: &mut TrainConfig) -> Result<(), String> {
    if !file.has_block("scheduler") {
        return Ok(());
    }
    if let Some(flag) = file.winner(TYPE) {
        file.note_rest("scheduler", Outcome::Overridden(flag));
        return Ok(());
    }
    let kind = file.text(TYPE).ok_or("`scheduler` needs a `type`")?;
    let rate = config.zero.optimizer.learning_rate;
    // Where DeepSpeed takes 0.001 for a peak that is not given, it ignores the rate that its user did give.
    let peak = match &*kind {
        "WarmupCosineLR" => rate,
        "OneCycle" => file.number(&param("cycle_max_lr")).ok_or("OneCycle needs `scheduler.params.cycle_max_lr`")?,
        "LRRangeTest" => file.number(&param("lr_range_test_min_lr")).unwrap_or(rate),
        _ => file.number(&param("warmup_max_lr")).unwrap_or(rate),
    };
    if peak != rate {
        file.note(RATE, Outcome::NoEffect("the scheduler has a rate of its own"));
    }
    let share = |rate: f64| if rate == 0.0 { 0.0 } else { rate / peak };
    let schedule = match &*kind {
        "OneCycle" => one_cycle(file, share)?,
        "LRRangeTest" => DeepSpeedSchedule::RangeTest {
            step_rate: file.number(&param("lr_range_test_step_rate")).unwrap_or(1.0),
            step_size: file.whole(&param("lr_range_test_step_size")).unwrap_or(2000),
            staircase: file.switch(&param("lr_range_test_staircase")).unwrap_or(false),
        },
        _ => with_warmup(file, &kind, share),
    };
    let starts_at_zero = matches!(
        schedule,
        Warmup { start: 0.0, .. } | WarmupDecay { start: 0.0, .. } | WarmupCosine { start: 0.0, .. }
    );
    if starts_at_zero && config.max_steps.is_some_and(|steps| steps <= 2) {
        tracing::warn!("this run will change no weight: as in DeepSpeed, {kind} gives its first two steps a rate of 0");
    }
    let warmup = param("warmup_num_steps");
    if !kind.starts_with("Warmup") {
        if std::mem::take(&mut config.warmup_steps) > 0.0 {
            tracing::warn!(
                "--warmup-steps and --warmup-ratio have no effect: the DeepSpeed file's scheduler is {kind}"
            );
        }
    } else if file.winner(&warmup).is_some() {
        file.read(&warmup);
    } else {
        config.warmup_steps = file.number_or(&warmup, config.warmup_steps, 1000.0);
    }
    (config.zero.optimizer.learning_rate, config.decay) = (peak, Decay::DeepSpeed(schedule));
    file.set("learning_rate", peak);
    file.set("lr_scheduler_type", kind);
    file.set("warmup_steps", config.warmup_steps);
    Ok(())
}

/// `share` divides a rate by the peak.
fn with_warmup(file: &mut File, kind: &str, share: impl Fn(f64) -> f64) -> DeepSpeedSchedule {
    let log = file.text(&param("warmup_type")).is_none_or(|shape| shape == "log");
    let total_steps = (kind != "WarmupLR").then(|| file.whole(&param("total_num_steps"))).flatten();
    if kind == "WarmupCosineLR" {
        let start = file.number(&param("warmup_min_ratio")).unwrap_or(0.0);
        let end = file.number(&param("cos_min_ratio")).unwrap_or(1e-4);
        return DeepSpeedSchedule::WarmupCosine { log, start, end, total_steps };
    }
    let start = file.number(&param("warmup_min_lr")).map_or(0.0, share);
    match kind {
        "WarmupLR" => DeepSpeedSchedule::Warmup { log, start },
        _ => DeepSpeedSchedule::WarmupDecay { log, start, total_steps },
    }
}

fn one_cycle(file: &mut File, share: impl Fn(f64) -> f64) -> Result<DeepSpeedSchedule, String> {
    let floor =
        file.number(&param("cycle_min_lr")).map(share).ok_or("OneCycle needs `scheduler.params.cycle_min_lr`")?;
    let mut pair = |name: &str, default| {
        let first = file.whole(&param(&format!("cycle_first_{name}"))).unwrap_or(default);
        [first, file.whole(&param(&format!("cycle_second_{name}"))).unwrap_or(first)]
    };
    let (legs, stairs) = (pair("step_size", 2000), pair("stair_count", 0));
    let decay_steps = file.number(&param("decay_step_size")).filter(|&steps| steps > 0.0);
    let cycles_momentum = file.switch(&param("cycle_momentum")).unwrap_or(true);
    if cycles_momentum {
        let momentum = file.flag("optim_args").and_then(|given| given.get("momentum"));
        for (flag, _) in [("--adam-beta1", file.flag("adam_beta1")), ("--optim-args momentum", momentum)]
            .into_iter()
            .filter(|(_, given)| given.is_some())
        {
            tracing::warn!(
                "the DeepSpeed file's OneCycle replaces {flag} in every step: set `cycle_momentum` to false"
            );
        }
    }
    let mut number = |name, default| file.number(&param(name)).unwrap_or(default);
    let momentum = cycles_momentum.then(|| [number("cycle_min_mom", 0.8), number("cycle_max_mom", 0.9)]);
    let mut each_step = |name| decay_steps.map_or(0.0, |steps| number(name, 0.0) / steps);
    let decay = each_step("decay_lr_rate");
    let momentum_growth = if cycles_momentum { each_step("decay_mom_rate") } else { 0.0 };
    Ok(DeepSpeedSchedule::OneCycle { floor, legs, stairs, decay, momentum, momentum_growth })
}
