//! What only several ranks can show: how fast their collectives are, and that they train as one rank does.

use candle_core::{Result, bail};
use candle_zero::{Engine, Group, Stage, Weights, ZeroConfig};
use candle_zero_kernels::mix;
use candle_zero_models::{ModelOptions, ModelSpec, Sample};
use candle_zero_train::train_step;
use serde_json::json;

use super::print;

/// Those of `tests/reference` for a gradient's norm.
const TOLERANCE: f64 = 5e-5;
const VOCABULARY: u64 = 101;

pub fn check(group: &Group, per_host: usize) -> Result<()> {
    let say = |name: &str, finding: String| if group.rank() == 0 { print(name, &finding) } else { Ok(()) };
    // About a layer of a large model, or on the CPU of a small one.
    let rates = group.measure_collectives(if group.device().is_cuda() { 256 << 20 } else { 8 << 20 })?;
    for (name, rate) in &rates {
        say(name, format!("{:.1} GB/s from each of {} ranks", rate / 1e9, group.size()))?;
    }
    let ring = rates[0].1.min(rates[1].1) / 1e9;
    let flag = if per_host < group.size() {
        format!("--host-link-gbps {:.2}", ring / per_host as f64)
    } else {
        format!("--link-gbps {ring:.1}")
    };
    say("links", format!("give {flag} to plan and to --auto"))?;

    let (rows, mut worst) = (2 * group.size(), 0f64);
    let alone = steps(Stage::Replicated, Group::single(group.device()), rows)?;
    for stage in Stage::ALL {
        let off =
            steps(stage, group.clone(), rows)?.into_iter().zip(&alone).map(|(own, alone)| (own / alone - 1.0).abs());
        worst = worst.max(group.max(off.map(|own| if own.is_nan() { f64::MAX } else { own }).fold(0.0, f64::max))?);
        if worst > TOLERANCE {
            bail!(
                "at stage {} the ranks' losses or gradients are {worst:.1e} off those of one rank: do not train on them",
                stage as u8
            );
        }
    }
    say(
        "parity",
        format!("at stages 0 to 3, a tiny model's losses and gradient norms are within {worst:.0e} of one rank's"),
    )
}

/// The loss and the gradient's norm of three steps in f32.
fn steps(stage: Stage, group: Group, rows: usize) -> Result<Vec<f64>> {
    let config = json!({
        "model_type": "llama", "num_hidden_layers": 2, "hidden_size": 48, "intermediate_size": 70, "num_attention_heads": 3,
        "vocab_size": VOCABULARY,
    });
    let (spec, mut zero) = (ModelSpec::new(&config, &ModelOptions::default())?, ZeroConfig::new(stage));
    (zero.optimizer.learning_rate, zero.accumulate_by_layer) = (1e-3, (stage == Stage::Weights).then_some(2));
    let mut engine = Engine::new(zero, group)?;
    let model = engine.load(&Weights::random(), |vb| spec.build(vb))?;
    let sample = |&row: &u64| {
        let ids = Vec::from_iter((0..9 + row % 5).map(|at| (mix(row, at) % VOCABULARY) as u32));
        [(Sample::new(ids.clone(), ids.into_iter().map(Some).collect()), row)]
    };
    let mut all = Vec::new();
    for _ in 0..3 {
        let step = train_step(&mut engine, &model, &Vec::from_iter(0..rows as u64), 1, sample)?;
        all.extend([step.loss, step.grad_norm].map(|own| own.unwrap_or(f64::NAN)));
    }
    Ok(all)
}
