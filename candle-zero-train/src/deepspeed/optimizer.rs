//! The optimizer and clipping.

use std::sync::Arc;

use candle_zero::optimizer::{Adam, AdamW, AdamW8bit, Lamb, Lion, Moments, Muon, MuonScaling, Optimizer, Sgd};
use serde_json::{Value, json};

use super::file::{File, Outcome};
use crate::TrainConfig;

pub(super) const RATE: &str = "optimizer.params.lr";
const DECAY: &str = "optimizer.params.weight_decay";
const BETAS: &str = "optimizer.params.betas";

pub(super) fn apply(file: &mut File, config: &mut TrainConfig) -> Result<(), String> {
    if let Some(limit) = file.number("gradient_clipping") {
        config.zero.max_grad_norm = (limit != 0.0).then_some(limit);
        file.set("max_grad_norm", limit);
    }
    if !file.has_block("optimizer") {
        return Ok(());
    }
    let kind = file.text("optimizer.type").ok_or("`optimizer` needs a `type`")?.to_lowercase();
    let is_from_file = file.winner("optimizer.type").is_none();
    // Unlike PyTorch's, DeepSpeed's Adam decouples its decay unless it is told not to.
    let kind = match &*kind {
        "adam" if is_from_file && file.switch("optimizer.params.adam_w_mode") != Some(false) => "adamw",
        other => other,
    };
    let optimizer = &mut config.zero.optimizer;
    optimizer.learning_rate = file.number_or(RATE, optimizer.learning_rate, 1e-3);
    let is_pytorchs = kind.starts_with("adam") && file.switch("optimizer.params.torch_adam") == Some(true);
    let default_decay = if is_pytorchs && kind == "adamw" { 0.01 } else { 0.0 };
    optimizer.weight_decay = file.number_or(DECAY, optimizer.weight_decay, default_decay);
    if optimizer.weight_decay > 0.0 && file.winner(DECAY).is_none() {
        file.note(DECAY, Outcome::Applied("not to biases and norms, which DeepSpeed decays too (--param-group)"));
    }

    let algorithm: Option<Arc<dyn Optimizer>> = match kind {
        "adamw" => Some(Arc::new(AdamW(moments(file)))),
        "adam" => Some(Arc::new(Adam(moments(file)))),
        "adamw_8bit" => Some(Arc::new(AdamW8bit(moments(file)))),
        // The others have settings of their own, which came with the flag.
        _ if !is_from_file => None,
        "lion" => {
            let [beta1, beta2] = betas(file);
            Some(Arc::new(Lion { beta1, beta2 }))
        }
        "lamb" => {
            let min_coeff = own(file, "min_coeff", "min_coeff").as_f64().unwrap_or(0.01);
            let max_coeff = own(file, "max_coeff", "max_coeff").as_f64().unwrap_or(10.0);
            file.set("optim_args", json!({ "min_coeff": min_coeff, "max_coeff": max_coeff }));
            let mut lamb = Lamb::default();
            (lamb.moments, lamb.min_coeff, lamb.max_coeff) = (moments(file), min_coeff, max_coeff);
            Some(Arc::new(lamb))
        }
        "muon" => {
            let rate = optimizer.learning_rate;
            optimizer.learning_rate = file.number("optimizer.params.muon_lr").unwrap_or(rate);
            let adamw_rate = own(file, "adam_lr", "adamw_lr").as_f64().unwrap_or(rate);
            let momentum = own(file, "momentum", "momentum").as_f64().unwrap_or(0.95);
            file.set("optim_args", json!({ "momentum": momentum, "adamw_lr": adamw_rate, "adjust_lr_fn": "original" }));
            let mut muon = Muon::default();
            (muon.momentum, muon.scaling) = (momentum, MuonScaling::Original);
            (muon.adamw, muon.adamw_learning_rate) = (moments(file), Some(adamw_rate));
            Some(Arc::new(muon))
        }
        _ => {
            let momentum = own(file, "momentum", "momentum").as_f64().unwrap_or(0.0);
            let nesterov = own(file, "nesterov", "nesterov").as_bool().unwrap_or(false);
            file.set("optim_args", json!({ "momentum": momentum, "nesterov": nesterov }));
            let mut sgd = Sgd::default();
            (sgd.momentum, sgd.nesterov) = (momentum, nesterov);
            Some(Arc::new(sgd))
        }
    };
    match algorithm {
        Some(algorithm) => optimizer.algorithm = algorithm,
        None => file.note_rest("optimizer", Outcome::Overridden("optim")),
    }
    if is_from_file {
        note_idle_flags(file, kind);
    }
    file.set("optim", kind);
    file.set("learning_rate", optimizer.learning_rate);
    file.set("weight_decay", optimizer.weight_decay);
    Ok(())
}

/// A setting that only some optimizers have: `argument` of `--optim-args`, or else the file's `param`, or else null.
fn own(file: &mut File, param: &str, argument: &str) -> Value {
    let key = format!("optimizer.params.{param}");
    match file.flag("optim_args").and_then(|given| given.get(argument)) {
        Some(given) => {
            file.note(&key, Outcome::Overridden("optim_args"));
            given.clone()
        }
        None => file.read(&key).unwrap_or_default(),
    }
}

fn note_idle_flags(file: &File, kind: &str) {
    let is_idle = |flag: &&str| file.flag(flag).is_some() && !file.settings.contains_key(*flag);
    let flags = ["adam_beta1", "adam_beta2", "adam_epsilon"].into_iter().filter(is_idle);
    let used = file.settings.get("optim_args").unwrap_or(&Value::Null);
    let arguments = file.flag("optim_args").and_then(Value::as_object).into_iter().flatten();
    let arguments = arguments.filter(|(key, value)| used.get(key) != Some(value));
    for flag in flags.map(|flag| flag.replace('_', "-")).chain(arguments.map(|(key, _)| format!("optim-args {key}"))) {
        tracing::warn!(
            "--{flag} has no effect: the DeepSpeed file's optimizer is {kind} (--optim hands it to the flags)"
        );
    }
}

fn betas(file: &mut File) -> [f64; 2] {
    let (listed, defaults) = (file.read(BETAS), Moments::default());
    let cycles_momentum = super::scheduler::cycles_momentum(file);
    [(0, "adam_beta1", defaults.beta1), (1, "adam_beta2", defaults.beta2)].map(|(index, flag, default)| {
        let given = file.flag(flag).and_then(Value::as_f64);
        let forced = (cycles_momentum && index == 1).then_some(0.99);
        if given.is_some() {
            file.note(BETAS, Outcome::Overridden(flag));
        } else if forced.is_some() {
            file.note(BETAS, Outcome::NoEffect("OneCycle moves beta1, and makes beta2 0.99"));
        }
        let beta = given.or(forced).or(listed.as_ref().and_then(|betas| betas[index].as_f64())).unwrap_or(default);
        file.set(flag, beta);
        beta
    })
}

fn moments(file: &mut File) -> Moments {
    let ([beta1, beta2], eps) = (betas(file), file.number("optimizer.params.eps").unwrap_or(Moments::default().eps));
    file.set("adam_epsilon", eps);
    Moments { beta1, beta2, eps }
}
