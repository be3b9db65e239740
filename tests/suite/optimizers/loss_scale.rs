//! Gradients that are not finite, and the loss scale that adapts to them.

use std::sync::Arc;

use candle_core::{DType, Device, Tensor};
use candle_zero::optimizer::AdamW;
use candle_zero::{Decay, Engine, Group, LossScaling, LrSchedule, Stage, Step, ZeroConfig};

use super::command::keep_only_checkpoint;
use super::library::{Bare, ODD, algorithms, config, random};
use crate::bad_input::assert_refusal;
use crate::reference::{check, layout};
use crate::support::*;

/// With one element, of the last shard, replaced.
fn spoilt(mut gradients: Tensors, value: f32) -> Tensors {
    let column = gradients.remove("column").unwrap().copy().unwrap();
    column.slice_set(&Tensor::new(&[[value]], &Device::Cpu).unwrap(), 0, 4).unwrap();
    gradients.into_iter().chain([("column".to_owned(), column)]).collect()
}

/// The weights after three good steps. `bad` gradients come between them.
fn with_bad_steps(config: &ZeroConfig, group: Group, bad: &[f32]) -> candle_core::Result<Tensors> {
    let mut bare = Bare::new(config, group, ODD, &random(ODD, 0))?;
    for seed in 1..=3 {
        assert!(bare.step(&random(ODD, seed))?.updated);
        for &value in bad {
            let step = bare.step(&spoilt(random(ODD, 9), value))?;
            assert!(!step.updated && !step.grad_norm.unwrap().is_finite(), "{step:?}");
        }
    }
    bare.zero.weights()
}

#[track_caller]
fn assert_equal(actual: &Tensors, expected: &Tensors, config: &ZeroConfig) {
    let mut tensors = expected.iter().filter(|(_, tensor)| tensor.elem_count() > 0);
    assert!(tensors.all(|(name, tensor)| distance(&actual[name], tensor) == 0.0), "{config:?}");
}

/// Weights, moments and counts must all be untouched for the later steps to have the same bits.
#[test]
fn one_bad_element_on_one_rank_makes_all_skip_and_leaves_no_trace() {
    #[cfg(target_os = "linux")]
    let disk = crate::offload::disk();
    for (index, algorithm) in algorithms().iter().enumerate() {
        let mut config = config(Stage::ALL[3 - index % 4], algorithm);
        #[cfg(target_os = "linux")]
        if index % 3 == 0 {
            (config.offload_optimizer, config.disk_folder) =
                (candle_zero::Placement::Disk, Some(disk.path().to_owned()));
        }
        let clean = Group::threads(3, |group| with_bad_steps(&config, group, &[])).unwrap().remove(0);
        for scaling in [None, Some(LossScaling::default())] {
            config.loss_scaling = scaling;
            for weights in
                Group::threads(3, |group| with_bad_steps(&config, group, &[f32::INFINITY, f32::NAN])).unwrap()
            {
                assert_equal(&weights, &clean, &config);
            }
        }
    }
}

fn scaled(scaling: Option<LossScaling>) -> ZeroConfig {
    let mut config = config(Stage::Weights, &(Arc::new(AdamW::default()) as _));
    config.loss_scaling = scaling;
    config
}

/// `script` has a `.` for each good step and an `x` for each that overflows.
fn steps(config: &ZeroConfig, script: &str) -> candle_core::Result<Vec<Step>> {
    let ranks = Group::threads(2, |group| {
        let mut bare = Bare::new(config, group, ODD, &random(ODD, 0))?;
        let (good, bad) = (random(ODD, 1), spoilt(random(ODD, 1), f32::INFINITY));
        script.chars().map(|kind| bare.step(if kind == '.' { &good } else { &bad })).collect::<Result<Vec<_>, _>>()
    })?;
    assert_eq!(format!("{:?}", ranks[0]), format!("{:?}", ranks[1]));
    Ok(ranks[0].clone())
}

#[test]
fn the_scale_follows_its_window_hysteresis_and_minimum() {
    for (hysteresis, consecutive, script, scales) in [
        (1, false, "x..x....xxxx.", &[16, 8, 8, 8, 4, 4, 4, 8, 8, 4, 2, 2, 2][..]),
        (2, false, "x.x.x...x.x.", &[16, 16, 16, 8, 8, 4, 4, 4, 8, 8, 8, 4]),
        (2, true, "x.x.xxx.", &[16, 16, 16, 16, 16, 16, 8, 4]),
    ] {
        let mut scaling = LossScaling::default();
        (scaling.initial, scaling.window, scaling.minimum) = (16.0, 3, 2.0);
        (scaling.hysteresis, scaling.consecutive_hysteresis) = (hysteresis, consecutive);
        let steps = steps(&scaled(Some(scaling)), script).unwrap();
        assert_eq!(steps.iter().map(|step| step.loss_scale.unwrap() as i32).collect::<Vec<_>>(), scales, "{script}");
    }
    assert!(
        steps(&scaled(Some(LossScaling::fixed(3.0))), "xxx.").unwrap().iter().all(|step| step.loss_scale == Some(3.0))
    );
}

#[test]
fn a_scale_that_overflows_falls_until_it_fits_and_the_schedule_waits() {
    let mut scaling = LossScaling::default();
    (scaling.initial, scaling.hysteresis) = (2f64.powi(64), 1);
    let mut config = scaled(Some(scaling));
    config.schedule = LrSchedule::new(Decay::Linear, 0.0, 10).unwrap();
    let mut bare = Bare::new(&config, Group::single(&Device::Cpu), ODD, &random(ODD, 0)).unwrap();
    // f32 ends just below 2^128.
    let large = spoilt(random(ODD, 1), 2f32.powi(90));
    let step = std::iter::repeat_with(|| bare.step(&large).unwrap()).find(|step| step.updated).unwrap();
    assert_eq!((step.number, step.loss_scale, step.learning_rate), (28, Some(2f64.powi(37)), 0.1));
    assert_close(step.grad_norm.unwrap(), 2f64.powi(90), 1e-6, "the norm is without the scale");
    bare.backward(&large).unwrap();
    assert_eq!(distance(&bare.zero.gradients().unwrap()["tall"], &large["tall"]), 0.0);
}

#[test]
fn endless_skipping_is_an_error() {
    // The default scale gives way 17 times first.
    for (scaling, allowed) in [(None, 19), (Some(LossScaling::fixed(8.0)), 19), (Some(LossScaling::default()), 36)] {
        let config = scaled(scaling);
        steps(&config, &format!("{}.{}", "x".repeat(allowed), "x".repeat(19))).unwrap();
        let error = steps(&config, &"x".repeat(allowed + 1)).unwrap_err().to_string();
        assert!(error.contains("not finite in the last 20 steps"), "{error}");
    }
}

#[test]
fn the_command_reports_each_skip_and_gives_up() {
    let (case, output) = (case("llama"), tempfile::TempDir::new().unwrap());
    let flags = "--ranks 2 --per-device-train-batch-size 1 --max-steps 100 --learning-rate 1e30";
    let Exit { code, stderr, .. } = run(&mut train_command(&case, &case.join("train.jsonl"), output.path(), flags));
    assert_eq!(stderr.matches("made no update: its gradient is not finite").count(), 19, "{stderr}");
    assert!(code == Some(1) && stderr.contains("not finite in the last 20 steps"), "{stderr}");
}

#[test]
fn a_scaled_run_follows_the_reference() {
    check("t5", &format!("{} --loss-scale 1000", layout(2, 3, true, true)));
    check("llama", &format!("{} --loss-scale dynamic --loss-scale-window 2", layout(3, 1, false, false)));
}

#[test]
fn the_scale_is_dynamic_for_f16_is_reported_and_is_resumed() {
    let (case, flags) =
        (case("llama"), "--max-steps 6 --dtype f16 --initial-scale-power 3 --loss-scale-window 2 --save-steps 3");
    let unbroken = Trained::new(&case, &case.join("train.jsonl"), flags);
    assert_eq!(unbroken.series("loss_scale"), [8.0, 8.0, 16.0, 16.0, 32.0, 32.0]);
    let folder = unbroken.folder.path();
    keep_only_checkpoint(folder, 3);
    let exit =
        run(&mut train_command(&case, &case.join("train.jsonl"), folder, &format!("{flags} --resume"))).success();
    assert!(exit.stderr.contains("checkpoint-3"), "{}", exit.stderr);
    let scales = read_lines(folder.join("metrics.jsonl")).into_iter().map(|line| line["loss_scale"].as_f64().unwrap());
    assert_eq!(scales.collect::<Vec<_>>(), unbroken.series("loss_scale"));
}

/// T5's feed-forward layers pass f16's largest number, and no scale of the loss helps a forward.
#[test]
fn f16_on_a_gpu_is_refused_early_with_the_advice_to_use_bf16() {
    let exit =
        run(command().args(["plan", "--device", "cuda", "--ranks", "1", "--dtype", "f16", "--model"]).arg(case("t5")));
    assert_refusal(&exit, &["f16 is not supported", "use bf16"]);
    let mut config = ZeroConfig::stage3();
    config.dtype = DType::F16;
    assert!(Engine::new(config, Group::single(&Device::Cpu)).err().unwrap().to_string().contains("use bf16"));
}

#[cfg(feature = "cuda")]
mod gpu {
    use super::*;

    #[test]
    fn a_bad_element_leaves_no_trace_in_either_type() {
        let device = candle_zero_kernels::cuda::open(0).unwrap();
        for (algorithm, dtype) in algorithms().iter().flat_map(|it| [(it, DType::F32), (it, DType::BF16)]) {
            let mut config = config(Stage::Weights, algorithm);
            config.dtype = dtype;
            let run = |bad| with_bad_steps(&config, Group::single(&device), bad).unwrap();
            assert_equal(&run(&[f32::INFINITY]), &run(&[]), &config);
        }
    }
}
