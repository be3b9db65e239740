//! `candle-zero generate`.

use std::path::PathBuf;

use candle_core::Result;
use candle_zero::Group;
use candle_zero_train::{Answerer, ChatTemplate, Inference, Predictor};
use clap::Args;

use crate::console::print_result;
use crate::failure::Failure;
use crate::flags::values::count;
use crate::flags::{DrawFlags, Given};
use crate::inference::ModelFlags;
use crate::launch::Launch;

#[derive(Args)]
pub struct Flags {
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
    /// The most answers that are written at once [default: 256 on CUDA, 16 on the CPU]
    #[arg(long, value_name = "N", value_parser = count)]
    max_num_seqs: Option<usize>,
    #[command(flatten)]
    draw: DrawFlags,
    #[command(flatten)]
    model: ModelFlags,
}

enum Prompts {
    One(Vec<u32>, Answerer),
    Rows(Predictor),
}

struct Job {
    launch: Launch,
    inference: Inference,
    prompts: Prompts,
}

impl Job {
    fn new(flags: &Flags, given: &Given) -> Result<Self> {
        let (launch, draw) = (flags.model.launch(Some(1))?, flags.draw.draw()?);
        let mut config = flags.model.config(launch, given);
        (config.zero.seed, config.generation_max_length) = (flags.draw.seed, Some(flags.max_new_tokens));
        let options = &mut config.data_options;
        (options.prompt_column, options.ignored_columns) = (flags.prompt_column.clone(), flags.ignore_columns.clone());
        options.chat_template =
            options.chat_template.take().or((flags.raw && flags.prompt.is_none()).then_some(ChatTemplate::None));
        config.data = flags.data.clone();
        let inference = Inference::open(config)?;
        let adjusted = |mut own: Answerer| {
            own.sampling.draw = draw;
            own.sampling.max_sequences = flags.max_num_seqs.unwrap_or(own.sampling.max_sequences);
            own
        };
        let prompts = match &flags.prompt {
            Some(text) => {
                let answerer = adjusted(inference.answerer()?);
                let prompt = inference.tokenizer(&answerer)?.prompt(flags.system.as_deref(), text, !flags.raw)?;
                inference.source.spec.longest_answer(&prompt).map(|_| Prompts::One(prompt, answerer))?
            }
            None => {
                // `predict` would also take a model that writes no text.
                inference.source.spec.check_writes_text()?;
                let mut rows = inference.predictor()?;
                (rows.answerer, rows.column) = (rows.answerer.map(adjusted), "completion");
                rows.given_column = Some("reference_completion");
                Prompts::Rows(rows)
            }
        };
        Ok(Self { launch, inference, prompts })
    }

    fn answer(&self, group: Group) -> Result<()> {
        let (engine, model) = self.inference.load(group)?;
        let (prompt, answerer) = match &self.prompts {
            Prompts::Rows(rows) => return rows.run(&engine, &model, 1, print_result),
            Prompts::One(prompt, answerer) => (prompt, answerer),
        };
        let answer =
            answerer.answer(model.sample(&engine, &[answerer.request(0, prompt)], &answerer.sampling)?.swap_remove(0));
        print_result(answerer.text(&answer.tokens)?)?;
        match answer.tokens.len() {
            _ if answer.is_finished => {}
            most if most == answerer.sampling.max_new_tokens => {
                tracing::warn!("the answer was cut at {most} tokens (--max-new-tokens)")
            }
            tokens => tracing::warn!("the answer was cut at {tokens} tokens: the model has no more positions"),
        }
        Ok(())
    }
}

pub fn run(flags: Flags, given: &Given) -> std::result::Result<(), Failure> {
    let job = Job::new(&flags, given).map_err(Failure::BadInput)?;
    job.launch.run(|group| job.answer(group))
}
