//! The flags that choose an optimizer and set what is its own.

use std::collections::BTreeMap;
use std::sync::Arc;

use candle_zero::optimizer::{
    Adafactor, Adam, AdamW, AdamW8bit, Lamb, Lion, Moments, Muon, MuonScaling, Optimizer, Sgd,
};
use clap::Args;
use clap::builder::{PossibleValue, PossibleValuesParser, TypedValueParser};
use serde::Serialize;
use serde_json::json;

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    AdamW,
    Adam,
    AdamW8bit,
    Sgd,
    Lion,
    Adafactor,
    Lamb,
    Muon,
}

/// Each with our name, and then transformers' other names for the same mathematics.
const NAMES: [(Kind, &[&str]); 8] = [
    (Kind::AdamW, &["adamw", "adamw_torch", "adamw_torch_fused", "adamw_hf", "adamw_apex_fused", "paged_adamw_32bit"]),
    (Kind::Adam, &["adam"]),
    (Kind::AdamW8bit, &["adamw_8bit", "adamw_bnb_8bit", "adamw_torch_8bit", "paged_adamw_8bit"]),
    (Kind::Sgd, &["sgd"]),
    (Kind::Lion, &["lion", "lion_32bit", "paged_lion_32bit"]),
    (Kind::Adafactor, &["adafactor"]),
    (Kind::Lamb, &["lamb"]),
    (Kind::Muon, &["muon"]),
];

#[derive(Clone)]
struct Choice {
    kind: Kind,
    name: &'static str,
    given: String,
}

fn choices() -> impl TypedValueParser<Value = Choice> {
    let values = NAMES.map(|(_, names)| PossibleValue::new(names[0]).aliases(&names[1..]));
    PossibleValuesParser::new(values).try_map(|given| {
        let given = given.to_lowercase();
        let (kind, names) = NAMES.into_iter().find(|(_, names)| names.contains(&&*given)).ok_or("it is unknown")?;
        Ok::<_, &str>(Choice { kind, name: names[0], given })
    })
}

#[derive(Clone, Serialize)]
#[serde(untagged)]
enum Value {
    Number(f64),
    Count(usize),
    Switch(bool),
    Text(String),
}

/// One `KEY=VALUE` of `--optim-args`, of the type that its key has.
fn setting(text: &str) -> Result<(String, Value), String> {
    let (key, value) = text.split_once('=').ok_or("write KEY=VALUE, such as momentum=0.9")?;
    let (key, value) = (key.trim(), value.trim());
    let parsed = match key {
        "momentum" | "min_coeff" | "max_coeff" | "clip_threshold" | "decay_rate" | "adamw_lr" => {
            value.parse().map(Value::Number).map_err(|_| "a number")
        }
        "ns_steps" => value.parse().map(Value::Count).map_err(|_| "a whole number"),
        "nesterov" | "scale_parameter" => value.to_lowercase().parse().map(Value::Switch).map_err(|_| "true or false"),
        "adjust_lr_fn" if !["original", "match_rms_adamw"].contains(&value) => Err("original or match_rms_adamw"),
        "adjust_lr_fn" | "adamw_tensors" => Ok(Value::Text(value.to_owned())),
        _ => return Err(format!("no optimizer has the key {key}. {KEYS}")),
    };
    Ok((key.to_owned(), parsed.map_err(|wanted| format!("{key} must be {wanted}"))?))
}

const KEYS: &str = "sgd takes momentum and nesterov; adafactor scale_parameter, clip_threshold and decay_rate; lamb \
                    min_coeff and max_coeff; muon momentum, nesterov, ns_steps, adjust_lr_fn, adamw_lr and adamw_tensors";

#[derive(Args)]
pub struct AlgorithmFlags {
    /// The optimizer; transformers' names work too. The decay of adam and sgd is an L2 penalty
    #[arg(long, default_value = "adamw", ignore_case = true, value_parser = choices())]
    optim: Choice,
    #[arg(long, value_name = "KEY=VALUE", value_delimiter = ',', value_parser = setting, help = KEYS)]
    optim_args: Vec<(String, Value)>,
    /// Decay of the first moment [default: 0.9]
    #[arg(long, value_name = "X")]
    adam_beta1: Option<f64>,
    /// Decay of the second moment [default: 0.999, or 0.99 for lion]
    #[arg(long, value_name = "X")]
    adam_beta2: Option<f64>,
    /// Added to the root of the second moment [default: 1e-8]
    #[arg(long, value_name = "X")]
    adam_epsilon: Option<f64>,
}

/// The `--optim-args` that have not been used yet. Of those with one key, the last counts.
struct Unused<'a>(BTreeMap<&'a str, &'a Value>);

impl Unused<'_> {
    fn number(&mut self, key: &str) -> Option<f64> {
        if let Value::Number(number) = self.0.remove(key)? { Some(*number) } else { None }
    }

    fn count(&mut self, key: &str) -> Option<usize> {
        if let Value::Count(count) = self.0.remove(key)? { Some(*count) } else { None }
    }

    fn switch(&mut self, key: &str) -> Option<bool> {
        if let Value::Switch(is_on) = self.0.remove(key)? { Some(*is_on) } else { None }
    }

    fn text(&mut self, key: &str) -> Option<&str> {
        if let Value::Text(text) = self.0.remove(key)? { Some(text) } else { None }
    }
}

impl AlgorithmFlags {
    fn moments(&self) -> Moments {
        let usual = Moments::default();
        // Under transformers' names, Lion gets Adam's betas, as it does there.
        let beta2 = if self.optim.given == "lion" { Lion::default().beta2 } else { usual.beta2 };
        Moments {
            beta1: self.adam_beta1.unwrap_or(usual.beta1),
            beta2: self.adam_beta2.unwrap_or(beta2),
            eps: self.adam_epsilon.unwrap_or(usual.eps),
        }
    }

    /// With the `--optim-args` that it does not use.
    fn build(&self) -> (Arc<dyn Optimizer>, Unused<'_>) {
        let moments = self.moments();
        let mut args = Unused(self.optim_args.iter().map(|(key, value)| (key.as_str(), value)).collect());
        let algorithm: Arc<dyn Optimizer> = match self.optim.kind {
            Kind::AdamW => Arc::new(AdamW(moments)),
            Kind::Adam => Arc::new(Adam(moments)),
            Kind::AdamW8bit => Arc::new(AdamW8bit(moments)),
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
        let (Choice { kind, name, given }, (_, args)) = (&self.optim, self.build());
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
    sgd.momentum = args.number("momentum").unwrap_or(sgd.momentum);
    sgd.nesterov = args.switch("nesterov").unwrap_or(sgd.nesterov);
    sgd
}

fn adafactor(args: &mut Unused) -> Adafactor {
    let mut adafactor = Adafactor::default();
    adafactor.scale_parameter = args.switch("scale_parameter").unwrap_or(adafactor.scale_parameter);
    adafactor.clip_threshold = args.number("clip_threshold").unwrap_or(adafactor.clip_threshold);
    adafactor.decay_rate = args.number("decay_rate").unwrap_or(adafactor.decay_rate);
    adafactor
}

fn lamb(args: &mut Unused, moments: Moments) -> Lamb {
    let mut lamb = Lamb::default();
    lamb.moments = moments;
    lamb.min_coeff = args.number("min_coeff").unwrap_or(lamb.min_coeff);
    lamb.max_coeff = args.number("max_coeff").unwrap_or(lamb.max_coeff);
    lamb
}

fn muon(args: &mut Unused, adamw: Moments) -> Muon {
    let mut muon = Muon::default();
    muon.momentum = args.number("momentum").unwrap_or(muon.momentum);
    muon.nesterov = args.switch("nesterov").unwrap_or(muon.nesterov);
    muon.ns_steps = args.count("ns_steps").unwrap_or(muon.ns_steps);
    muon.scaling = match args.text("adjust_lr_fn") {
        Some("match_rms_adamw") => MuonScaling::MatchRmsAdamW,
        _ => MuonScaling::Original,
    };
    muon.adamw = adamw;
    muon.adamw_learning_rate = args.number("adamw_lr");
    muon.adamw_tensors =
        args.text("adamw_tensors").iter().flat_map(|text| text.split('+')).map(str::to_owned).collect();
    muon
}

/// With the defaults filled in.
impl Serialize for AlgorithmFlags {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let (Moments { beta1, beta2, eps }, args) = (self.moments(), BTreeMap::from_iter(self.optim_args.clone()));
        let args = Some(args).filter(|args| !args.is_empty());
        json!({ "optim": self.optim.name, "optim_args": args, "adam_beta1": beta1, "adam_beta2": beta2, "adam_epsilon": eps })
            .serialize(serializer)
    }
}
