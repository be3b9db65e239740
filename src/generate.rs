//! `candle-zero generate`.

use candle_core::Result;
use candle_zero::{Engine, Group, Weights, ZeroConfig};
use candle_zero_models::{ModelSource, ModelSpec};
use candle_zero_train::{Tokenizer, TrainConfig};
use clap::Args;

use crate::console::print_result;
use crate::failure::Failure;
use crate::flags::values::count;
use crate::flags::{Compute, Given};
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
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: String,
    /// A system prompt
    #[arg(long, value_name = "TEXT")]
    system: Option<String>,
    /// Continue the prompt as plain text, without the model's chat template
    #[arg(long, conflicts_with_all = ["chat_template", "chat_template_kwargs"])]
    raw: bool,
    /// Stop after this many tokens
    #[arg(long, value_name = "N", default_value_t = 128, value_parser = count)]
    max_new_tokens: usize,
    #[command(flatten)]
    compute: Compute,
}

struct Request {
    launch: Launch,
    config: ZeroConfig,
    spec: ModelSpec,
    weights: Weights,
    tokenizer: Tokenizer,
    prompt: Vec<u32>,
}

impl Request {
    fn new(flags: &Flags, given: &Given) -> Result<Self> {
        let launch = Launch::new(flags.compute.device, Some(1))?;
        let mut config = ZeroConfig::inference();
        config.dtype = flags.compute.dtype(launch.device);
        let mut settings = TrainConfig::new("", "", "");
        given.apply(&mut settings);
        let TrainConfig { mut additions, mut model_options, data_options: options, .. } = settings;
        (additions.adapter, model_options.implementation) = (flags.adapter.clone(), flags.compute.implementation);
        let ModelSource { folder, spec, weights, lora, .. } =
            ModelSource::open(&flags.model, &additions, &model_options, true)?;
        config.lora = lora;
        spec.outline(&config, &weights)?;
        let tokenizer = Tokenizer::open_with(&folder, &options)?;
        tokenizer.idle_variables(&options).into_iter().for_each(|notice| tracing::warn!("{notice}"));
        let prompt = tokenizer.prompt(flags.system.as_deref(), &flags.prompt, !flags.raw)?;
        spec.longest_answer(&prompt)?;
        Ok(Self { launch, config, spec, weights, tokenizer, prompt })
    }

    fn answer(&self, group: Group, max_new_tokens: usize) -> Result<()> {
        let mut engine = Engine::new(self.config.clone(), group)?;
        let model = engine.load(&self.weights, |vb| self.spec.build(vb))?;
        let answer = model.generate(&engine, &self.prompt, max_new_tokens, self.tokenizer.stop_tokens())?;
        print_result(self.tokenizer.decode(&answer)?)?;
        if answer.len() == max_new_tokens {
            tracing::warn!("the answer was cut at {max_new_tokens} tokens (--max-new-tokens)");
        } else if answer.len() == self.spec.longest_answer(&self.prompt)? {
            tracing::warn!("the answer was cut at {} tokens: the model has no more positions", answer.len());
        }
        Ok(())
    }
}

pub fn run(flags: Flags, given: &Given) -> std::result::Result<(), Failure> {
    let request = Request::new(&flags, given).map_err(Failure::BadInput)?;
    request.launch.run(|group| request.answer(group, flags.max_new_tokens))
}
