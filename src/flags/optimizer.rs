//! The flags that choose an optimizer and set what is its own.

use std::collections::BTreeMap;
use std::str::FromStr;
use std::sync::Arc;

use candle_zero::optimizer::{
    Adafactor, Adam, AdamW, AdamW8bit, AdamWBf16, Lamb, Lion, Moments, Muon, MuonScaling, Optimizer, Sgd,
};
use clap::Args;
use serde::Serialize;
use serde_json::{Value, json};

use super::table::help;
use super::values::{Words, spelt_one_of, word_of};

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    AdamW,
    Adam,
    AdamWBf16,
    AdamW8bit,
    Sgd,
    Lion,
    Adafactor,
    Lamb,
    Muon,
}

/// Each with our name, and then transformers' other names for the same mathematics.
const NAMES: Words<Kind> = &[
    (Kind::AdamW, &["adamw", "adamw_torch", "adamw_torch_fused", "adamw_hf", "adamw_apex_fused", "paged_adamw_32bit"]),
    (Kind::Adam, &["adam"]),
    (Kind::AdamWBf16, &["adamw_bf16"]),
    (Kind::AdamW8bit, &["adamw_8bit", "adamw_bnb_8bit", "adamw_torch_8bit", "paged_adamw_8bit"]),
    (Kind::Sgd, &["sgd"]),
    (Kind::Lion, &["lion", "lion_32bit", "paged_lion_32bit"]),
    (Kind::Adafactor, &["adafactor"]),
    (Kind::Lamb, &["lamb"]),
    (Kind::Muon, &["muon"]),
];

/// One `KEY=VALUE` of `--optim-args`, of the type that its key has.
fn setting(text: &str) -> Result<(String, String), String> {
    let (key, value) = text.split_once('=').ok_or("write KEY=VALUE, such as momentum=0.9")?;
    let (key, value) = (key.trim(), value.trim());
    let (is_valid, wanted) = match key {
        "momentum" | "min_coeff" | "max_coeff" | "clip_threshold" | "decay_rate" | "adamw_lr" => {
            (value.parse::<f64>().is_ok(), "a number")
        }
        "ns_steps" => (value.parse::<usize>().is_ok(), "a whole number"),
        "nesterov" | "scale_parameter" => (value.to_lowercase().parse::<bool>().is_ok(), "true or false"),
        "adjust_lr_fn" => (["original", "match_rms_adamw"].contains(&value), "original or match_rms_adamw"),
        "adamw_tensors" => (true, "names"),
        _ => return Err(format!("no optimizer has the key {key}. {KEYS}")),
    };
    if is_valid { Ok((key.to_owned(), value.to_owned())) } else { Err(format!("{key} must be {wanted}")) }
}

const KEYS: &str = "sgd takes momentum and nesterov; adafactor scale_parameter, clip_threshold and decay_rate; lamb \
                    min_coeff and max_coeff; muon momentum, nesterov, ns_steps, adjust_lr_fn, adamw_lr and adamw_tensors";

#[derive(Args)]
#[command(next_help_heading = "Optimizer")]
pub struct OptimizerFlags {
    /// The optimizer; transformers' names work too. The decay of adam and sgd is an L2 penalty
    #[arg(long, default_value = "adamw", ignore_case = true, value_parser = spelt_one_of(NAMES))]
    optim: (Kind, String),
    #[arg(long, value_name = "KEY=VALUE", value_delimiter = ',', value_parser = setting, help = KEYS)]
    optim_args: Vec<(String, String)>,
    #[arg(long, value_name = "X", help = help("Decay of the first moment", Moments::default().beta1))]
    adam_beta1: Option<f64>,
    #[arg(long, value_name = "X")]
    #[arg(help = help("Decay of the second moment", format!("{}, or {} for lion", Moments::default().beta2, Lion::default().beta2)))]
    adam_beta2: Option<f64>,
    #[arg(long, value_name = "X", help = help("Added to the root of the second moment", Moments::default().eps))]
    adam_epsilon: Option<f64>,
}

/// The `--optim-args` that have not been used yet. Of those with one key, the last counts.
struct Unused<'a>(BTreeMap<&'a str, &'a str>);

impl Unused<'_> {
    fn take<T: FromStr>(&mut self, key: &str) -> Option<T> {
        self.0.remove(key)?.to_lowercase().parse().ok()
    }

    fn set<T: FromStr + Copy>(&mut self, key: &str, field: &mut T) {
        *field = self.take(key).unwrap_or(*field);
    }
}

impl OptimizerFlags {
    fn moments(&self) -> Moments {
        let usual = Moments::default();
        // Under transformers' names, Lion gets Adam's betas, as it does there.
        let beta2 = if self.optim.1 == "lion" { Lion::default().beta2 } else { usual.beta2 };
        Moments {
            beta1: self.adam_beta1.unwrap_or(usual.beta1),
            beta2: self.adam_beta2.unwrap_or(beta2),
            eps: self.adam_epsilon.unwrap_or(usual.eps),
        }
    }

    /// With the `--optim-args` that it does not use.
    fn build(&self) -> (Arc<dyn Optimizer>, Unused<'_>) {
        let moments = self.moments();
        let mut args = Unused(self.optim_args.iter().map(|(key, value)| (&**key, &**value)).collect());
        let algorithm: Arc<dyn Optimizer> = match self.optim.0 {
            Kind::AdamW => Arc::new(AdamW(moments)),
            Kind::Adam => Arc::new(Adam(moments)),
            Kind::AdamW8bit => Arc::new(AdamW8bit(moments)),
            Kind::AdamWBf16 => Arc::new(AdamWBf16(moments)),
            Kind::Sgd => Arc::new(sgd(&mut args)),
            Kind::Lion => Arc::new(Lion { beta1: moments.beta1, beta2: moments.beta2 }),
            Kind::Adafactor => Arc::new(adafactor(&mut args)),
            Kind::Lamb => Arc::new(lamb(&mut args, moments)),
            Kind::Muon => Arc::new(muon(&mut args, moments)),
        };
        (algorithm, args)
    }

    pub fn algorithm(&self) -> Arc<dyn Optimizer> {
        self.build().0
    }

    pub fn note_idle_flags(&self) {
        let ((kind, given), name, (_, args)) = (&self.optim, word_of(NAMES, &self.optim.0), self.build());
        let has_betas = !matches!(kind, Kind::Sgd | Kind::Adafactor);
        let flags = [
            ("--adam-beta1", self.adam_beta1, has_betas),
            ("--adam-beta2", self.adam_beta2, has_betas),
            ("--adam-epsilon", self.adam_epsilon, has_betas && *kind != Kind::Lion),
        ];
        let idle = flags.into_iter().filter(|(_, value, is_used)| value.is_some() && !is_used);
        for idle in idle.map(|(flag, ..)| flag.to_owned()).chain(args.0.keys().map(|key| format!("--optim-args {key}")))
        {
            tracing::warn!("{idle} has no effect: --optim {name} does not use it");
        }
        if given.starts_with("paged_") {
            tracing::warn!("--optim {given} runs as {name}, and pages nothing: --offload-optimizer moves its state");
        }
    }
}

fn sgd(args: &mut Unused) -> Sgd {
    let mut sgd = Sgd::default();
    args.set("momentum", &mut sgd.momentum);
    args.set("nesterov", &mut sgd.nesterov);
    sgd
}

fn adafactor(args: &mut Unused) -> Adafactor {
    let mut adafactor = Adafactor::default();
    args.set("scale_parameter", &mut adafactor.scale_parameter);
    args.set("clip_threshold", &mut adafactor.clip_threshold);
    args.set("decay_rate", &mut adafactor.decay_rate);
    adafactor
}

fn lamb(args: &mut Unused, moments: Moments) -> Lamb {
    let mut lamb = Lamb::default();
    lamb.moments = moments;
    args.set("min_coeff", &mut lamb.min_coeff);
    args.set("max_coeff", &mut lamb.max_coeff);
    lamb
}

fn muon(args: &mut Unused, adamw: Moments) -> Muon {
    let mut muon = Muon::default();
    args.set("momentum", &mut muon.momentum);
    args.set("nesterov", &mut muon.nesterov);
    args.set("ns_steps", &mut muon.ns_steps);
    if args.0.remove("adjust_lr_fn").is_some_and(|name| name == "match_rms_adamw") {
        muon.scaling = MuonScaling::MatchRmsAdamW;
    }
    muon.adamw = adamw;
    muon.adamw_learning_rate = args.take("adamw_lr");
    muon.adamw_tensors
        .extend(args.0.remove("adamw_tensors").iter().flat_map(|text| text.split('+')).map(str::to_owned));
    muon
}

/// With the defaults filled in.
impl Serialize for OptimizerFlags {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Moments { beta1, beta2, eps } = self.moments();
        let typed = |text: &str| text.to_lowercase().parse().unwrap_or(Value::from(text));
        let args: BTreeMap<_, _> = self.optim_args.iter().map(|(key, text)| (key, typed(text))).collect();
        let args = Some(args).filter(|args| !args.is_empty());
        json!({ "optim": word_of(NAMES, &self.optim.0), "optim_args": args, "adam_beta1": beta1, "adam_beta2": beta2, "adam_epsilon": eps })
            .serialize(serializer)
    }
}
