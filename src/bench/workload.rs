//! A benchmark's workload, and its random rows.

use std::num::NonZeroUsize;

use candle_core::{Error, Result, bail};
use candle_zero::{Lora, Placement};
use candle_zero_kernels::mix;
use candle_zero_models::{ModelSpec, Quantize, Sample, Task};
use candle_zero_train::{Example, ObjectiveKind, Reward, TrainConfig};
use serde_json::{Map, Value};

use super::Flags;
use crate::flags::DeviceKind;

/// What a workload keeps in host memory.
#[derive(Clone, Copy, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Offload {
    None,
    Optimizer,
    All,
}

#[derive(serde::Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Workload {
    /// Of one rank's micro-batch.
    pub rows: NonZeroUsize,
    pub seq: NonZeroUsize,
    /// An encoder-decoder's target length.
    pub target: Option<NonZeroUsize>,
    pub accumulate: NonZeroUsize,
    pub recompute: bool,
    pub offload: Offload,
    pub device: Option<DeviceKind>,
    /// The rank of adapters on every projection.
    pub lora: Option<NonZeroUsize>,
    pub base: Option<Quantize>,
    pub objective: Option<ObjectiveKind>,
    /// Under an objective, how many of `seq` are the prompt.
    prompt: Option<NonZeroUsize>,
    /// GRPO's completions for each prompt.
    generations: Option<NonZeroUsize>,
    pub config: Value,
}

impl Workload {
    pub fn tokens_a_row(&self) -> usize {
        self.seq.get().saturating_add(self.target.map_or(0, NonZeroUsize::get))
    }

    /// Sets all that it says of a run, but for recompute.
    pub fn apply(&self, run: &mut TrainConfig) -> Result<()> {
        (run.batch_size, run.accumulation) = (self.rows.get(), self.accumulate.get());
        [run.zero.offload_optimizer, run.zero.offload_weights] = match self.offload {
            Offload::None => [Placement::Device; 2],
            Offload::Optimizer => [Placement::Host, Placement::Device],
            Offload::All => [Placement::Host; 2],
        };
        if let Some(rank) = self.lora {
            // Experts are adapted only by name.
            let has_experts = ModelSpec::new(&self.config, &run.model_options).is_ok_and(|own| own.routing().is_some());
            let named = ["q", "k", "v", "o", "gate", "up", "down"].map(|name| format!("{name}_proj")).to_vec();
            run.additions.lora.target_modules = if has_experts { named } else { vec![Lora::ALL_LINEAR.into()] };
            run.additions.lora.rank = Some(rank.get());
        }
        run.additions.quantize.format = self.base;
        run.alignment.objective = self.objective.unwrap_or_default();
        run.alignment.num_generations = self.generations.map(NonZeroUsize::get);
        if self.prompt.is_some_and(|prompt| prompt >= self.seq) || self.objective.is_some() != self.prompt.is_some() {
            bail!("the fields objective and prompt go together, and prompt must be below seq");
        }
        if self.objective == Some(ObjectiveKind::Grpo) {
            run.alignment.max_completion_length = Some(self.seq.get() - self.prompt_tokens());
            let arbitrary =
                |tokens: &[u32]| tokens.iter().fold(0, |key, &token| mix(key, token.into())) as f64 / u64::MAX as f64;
            run.alignment.rewards =
                vec![Reward::function("random", move |all| Ok(all.iter().map(|own| arbitrary(own.tokens)).collect()))];
        }
        Ok(())
    }

    pub fn prompt_tokens(&self) -> usize {
        self.prompt.map_or(1, NonZeroUsize::get)
    }

    pub fn random_example(&self, spec: &ModelSpec, objective: ObjectiveKind, key: u64) -> Example {
        let tokens = |key, len: usize| {
            Vec::from_iter((0..len as u64).map(|at| (mix(key, at) % spec.vocab_size() as u64) as u32))
        };
        let answers = if objective == ObjectiveKind::Grpo { 0 } else { 1 + u64::from(objective.takes_pairs()) };
        let answers =
            Vec::from_iter((0..answers).map(|at| tokens(mix(!key, at), self.seq.get() - self.prompt_tokens())));
        let mut example = Example::of_tokens(&tokens(key, self.prompt_tokens()), &answers);
        for sample in &mut example.samples {
            match objective {
                ObjectiveKind::Kto => sample.value = Some((key % 2) as f32),
                ObjectiveKind::Reward => sample.labels.clear(),
                _ => {}
            }
        }
        example
    }

    pub fn read(Flags { workloads, name, set, .. }: &Flags) -> Result<Self> {
        let in_file = |error: &dyn std::fmt::Display| Error::Msg(format!("{}: {error}", workloads.display()));
        let text = std::fs::read_to_string(workloads).map_err(|error| in_file(&error))?;
        let all: Map<String, Value> =
            serde_json::from_str(text.trim_start_matches('\u{feff}')).map_err(|error| in_file(&error))?;
        let Some(Value::Object(mut fields)) = all.get(name).cloned() else {
            let names: Vec<&str> = all.keys().map(String::as_str).collect();
            return Err(in_file(&format!("no workload is called {name}; there are {}", names.join(", "))));
        };
        fields.extend(serde_json::from_str::<Map<_, _>>(set).map_err(|error| Error::Msg(format!("--set: {error}")))?);
        serde_json::from_value(fields.into()).map_err(|error| in_file(&format!("{name}: {error}")))
    }

    pub fn random_sample(&self, spec: &ModelSpec, key: u64) -> Sample {
        let tokens = |key, len: NonZeroUsize| -> Vec<u32> {
            (0..len.get() as u64).map(|at| (mix(key, at) % spec.vocab_size() as u64) as u32).collect()
        };
        let input_ids = tokens(key, self.seq);
        let labels = self.target.map_or_else(|| input_ids.clone(), |len| tokens(!key, len));
        let task = spec.task();
        let kinds = if let Task::TokenClassification { classes } = task { classes as u32 } else { u32::MAX };
        // About the 15% of the words that it is the custom to mask.
        let every = if task.masks_words() { 7 } else { 1 };
        let labels = labels.into_iter().enumerate().map(|(at, label)| (at % every == 0).then_some(label % kinds));
        let labels = if task.labels_samples() && !task.masks_words() { Vec::new() } else { labels.collect() };
        let class = task.classes().map(|classes| (key % classes as u64) as u32);
        Sample::new(input_ids, labels)
            .with_class(class)
            .with_value((task == Task::Regression).then_some((key % 5) as f32))
    }
}
