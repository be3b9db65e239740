//! `candle-zero generate`.

use std::path::PathBuf;

use candle_core::Result;
use candle_zero::{Engine, Group, Weights, ZeroConfig};
use candle_zero_kernels::mix;
use candle_zero_models::{Draw, ModelSource, ModelSpec, Request, Sampling};
use candle_zero_train::{ChatTemplate, Dataset, Tokenizer, TrainConfig};
use clap::Args;
use serde_json::Value;

use crate::console::print_result;
use crate::failure::Failure;
use crate::flags::values::count;
use crate::flags::{Compute, DeviceKind, Given};
use crate::launch::Launch;

#[derive(Args)]
pub struct Flags {
    /// A folder or a Hub id, or an adapter's folder
    #[arg(long, value_name = "DIR_OR_HUB_ID")]
    model: String,
    /// A PEFT adapter to put on the model
    #[arg(long, value_name = "DIR_OR_HUB_ID")]
    adapter: Option<String>,
    /// What the user says
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true, required_unless_present = "data")]
    prompt: Option<String>,
    /// Or files of prompts, in any format that train reads; each row is printed as a JSON line with its `completion`
    #[arg(long, alias = "prompts", value_name = "FILE", num_args = 1.., conflicts_with = "prompt")]
    data: Vec<PathBuf>,
    /// The column of the prompts, if it has no usual name
    #[arg(long, value_name = "NAME", conflicts_with = "prompt")]
    prompt_column: Option<String>,
    /// Columns that are no part of the prompt, though their names suggest it
    #[arg(long, value_name = "NAME", value_delimiter = ',', num_args = 1.., conflicts_with = "prompt")]
    ignore_columns: Vec<String>,
    /// A system prompt; rows bring their own, in a column `system`
    #[arg(long, value_name = "TEXT", conflicts_with = "data")]
    system: Option<String>,
    /// Continue the prompt as plain text, without the model's chat template
    #[arg(long, conflicts_with_all = ["chat_template", "chat_template_kwargs"])]
    raw: bool,
    /// Stop after this many tokens
    #[arg(long, value_name = "N", default_value_t = 128, value_parser = count)]
    max_new_tokens: usize,
    /// Sample, with the logits divided by this; 0 takes the likeliest token
    #[arg(long, value_name = "X", default_value_t = 0.0)]
    temperature: f32,
    /// Sample among so many of the likeliest tokens [default: all]
    #[arg(long, value_name = "N")]
    top_k: Option<u32>,
    /// Sample among the likeliest tokens that have this share of the probability [default: 1]
    #[arg(long, value_name = "SHARE")]
    top_p: Option<f32>,
    /// Keys the samples, with each row's number
    #[arg(long, default_value_t = 42)]
    seed: u64,
    /// The most answers that are written at once [default: 256 on CUDA, 16 on the CPU]
    #[arg(long, value_name = "N", value_parser = count)]
    max_num_seqs: Option<usize>,
    #[command(flatten)]
    compute: Compute,
}

enum Prompts {
    One(Vec<u32>),
    Rows(Dataset),
}

struct Job {
    launch: Launch,
    config: ZeroConfig,
    spec: ModelSpec,
    weights: Weights,
    tokenizer: Tokenizer,
    prompts: Prompts,
    sampling: Sampling,
}

impl Job {
    fn new(flags: &Flags, given: &Given) -> Result<Self> {
        let launch = Launch::new(flags.compute.device, Some(1))?;
        let mut config = ZeroConfig::inference();
        (config.dtype, config.seed) = (flags.compute.dtype(launch.device), flags.seed);
        let draw =
            Draw { temperature: flags.temperature, top_p: flags.top_p.unwrap_or(1.0), top_k: flags.top_k.unwrap_or(0) };
        draw.check()?;
        if draw.temperature == 0.0 && draw != Draw::GREEDY {
            tracing::warn!("--top-k and --top-p have no effect: without --temperature, the likeliest token is taken");
        }
        let mut settings = TrainConfig::new("", "", "");
        given.apply(&mut settings);
        let TrainConfig { mut additions, mut model_options, data_options: mut options, .. } = settings;
        (additions.adapter, model_options.implementation) = (flags.adapter.clone(), flags.compute.implementation);
        let ModelSource { folder, spec, weights, lora, .. } =
            ModelSource::open(&flags.model, &additions, &model_options, true)?;
        config.lora = lora;
        spec.outline(&config, &weights)?;
        let tokenizer = Tokenizer::open_with(&folder, &options)?;
        let prompts = match &flags.prompt {
            Some(text) => {
                tokenizer.idle_variables(&options).into_iter().for_each(|notice| tracing::warn!("{notice}"));
                let prompt = tokenizer.prompt(flags.system.as_deref(), text, !flags.raw)?;
                spec.longest_answer(&prompt).map(|_| Prompts::One(prompt))?
            }
            None => {
                spec.longest_answer(&[0])?;
                (options.prompt_column, options.ignored_columns) =
                    (flags.prompt_column.clone(), flags.ignore_columns.clone());
                options.chat_template = options.chat_template.or(flags.raw.then_some(ChatTemplate::None));
                Prompts::Rows(Dataset::load_prompts(&flags.data, &folder, &options)?)
            }
        };
        let mut sampling = Sampling::greedy(flags.max_new_tokens, tokenizer.stop_tokens());
        let usual = if launch.device == DeviceKind::Cuda { Sampling::MAX_SEQUENCES } else { 16 };
        (sampling.draw, sampling.max_sequences) = (draw, flags.max_num_seqs.unwrap_or(usual));
        Ok(Self { launch, config, spec, weights, tokenizer, prompts, sampling })
    }

    fn answer(&self, group: Group) -> Result<()> {
        let mut engine = Engine::new(self.config.clone(), group)?;
        let model = engine.load(&self.weights, |vb| self.spec.build(vb))?;
        let Sampling { max_new_tokens, stop_tokens, max_sequences, .. } = &self.sampling;
        // Each answer's text and tokens, and whether it has ended by itself.
        let write = |first: usize, prompts: &[Vec<u32>]| -> Result<Vec<(String, usize, bool)>> {
            let requests =
                (first as u64..).zip(prompts).map(|(row, prompt)| Request { prompt, key: mix(self.config.seed, row) });
            let read = |mut answer: Vec<u32>| {
                let is_finished = answer.pop_if(|last| stop_tokens.contains(last)).is_some();
                Ok((self.tokenizer.decode(&answer)?, answer.len(), is_finished))
            };
            model.sample(&engine, &Vec::from_iter(requests), &self.sampling)?.into_iter().map(read).collect()
        };
        let rows = match &self.prompts {
            Prompts::Rows(rows) => rows,
            Prompts::One(prompt) => {
                let (text, tokens, is_finished) = write(0, std::slice::from_ref(prompt))?.swap_remove(0);
                print_result(text)?;
                if tokens == *max_new_tokens {
                    tracing::warn!("the answer was cut at {max_new_tokens} tokens (--max-new-tokens)");
                } else if !is_finished {
                    tracing::warn!("the answer was cut at {tokens} tokens: the model has no more positions");
                }
                return Ok(());
            }
        };
        let mut cut = 0;
        for first in (0..rows.len()).step_by(*max_sequences) {
            let prompts =
                Vec::from_iter((first..rows.len()).take(*max_sequences).map(|row| rows.sample(row).input_ids));
            for (row, (text, _, is_finished)) in (first..).zip(write(first, &prompts)?) {
                let mut fields = rows.fields(row);
                if let Some(given) = fields.insert("completion".to_owned(), text.into()) {
                    fields.insert("reference_completion".to_owned(), given);
                }
                fields.insert("finish_reason".to_owned(), if is_finished { "stop" } else { "length" }.into());
                cut += usize::from(!is_finished);
                print_result(Value::Object(fields))?;
            }
        }
        if cut > 0 {
            tracing::warn!("{cut} of {} answers were cut (--max-new-tokens)", rows.len());
        }
        Ok(())
    }
}

pub fn run(flags: Flags, given: &Given) -> std::result::Result<(), Failure> {
    let job = Job::new(&flags, given).map_err(Failure::BadInput)?;
    job.launch.run(|group| job.answer(group))
}
