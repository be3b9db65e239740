//! `candle-zero chat`.

use std::io::{IsTerminal, Write};
use std::sync::Arc;

use candle_core::{Error, Result, bail};
use candle_zero::Group;
use candle_zero_train::{Answerer, Inference, Tokenizer, inert};
use clap::Args;

use crate::console::{print_part, print_result, report_error};
use crate::failure::{self, Failure};
use crate::flags::values::count;
use crate::flags::{DrawFlags, Given};
use crate::inference::ModelFlags;
use crate::launch::Launch;

const HELP: &str = "each line is a message; /reset starts a new conversation, and /exit or Ctrl-D ends";

#[derive(Args)]
pub struct Flags {
    /// A system prompt
    #[arg(long, value_name = "TEXT")]
    system: Option<String>,
    /// End an answer after this many tokens
    #[arg(long, value_name = "N", default_value_t = 1024, value_parser = count)]
    max_new_tokens: usize,
    #[command(flatten)]
    draw: DrawFlags,
    #[command(flatten)]
    model: ModelFlags,
}

struct Chat {
    launch: Launch,
    inference: Inference,
    answerer: Answerer,
    tokenizer: Arc<Tokenizer>,
}

impl Chat {
    fn new(flags: &Flags, given: &Given) -> Result<Self> {
        let (launch, draw) = (flags.model.launch(Some(1))?, flags.draw.draw()?);
        let mut config = flags.model.config(launch, given);
        (config.zero.seed, config.generation_max_length) = (flags.draw.seed, Some(flags.max_new_tokens));
        let inference = Inference::open(config)?;
        let mut answerer = inference.answerer()?;
        let tokenizer = inference.tokenizer(&answerer)?;
        answerer.sampling.draw = draw;
        if !tokenizer.has_chat_template() {
            bail!(
                "the model has no chat template: give --chat-template FILE, or ask it single questions with `generate`"
            );
        }
        tokenizer.conversation(flags.system.as_deref(), &["Hello".to_owned()])?;
        Ok(Self { launch, inference, answerer, tokenizer })
    }

    fn talk(&self, system: Option<&str>, group: Group) -> Result<()> {
        let ((engine, model), mut turns) = (self.inference.load(group)?, Vec::new());
        let is_typed = std::io::stdin().is_terminal();
        if is_typed {
            tracing::info!("{HELP}");
        }
        let lines = std::iter::from_fn(|| {
            _ = is_typed.then(|| write!(std::io::stderr(), "> "));
            std::io::stdin().lines().next()
        });
        for (index, line) in lines.enumerate() {
            match line.map_err(|error| Error::Msg(format!("cannot read message {}: {error}", index + 1)))?.trim() {
                "" => continue,
                "/exit" | "/quit" | "/bye" => break,
                "/help" | "/?" => {
                    tracing::info!("{HELP}");
                    continue;
                }
                "/reset" => {
                    turns.clear();
                    continue;
                }
                message => turns.push(message.to_owned()),
            }
            let prompt = self.tokenizer.conversation(system, &turns);
            let prompt = match prompt.and_then(|own| model.spec().longest_answer(&own).map(|_| own)) {
                Err(error) if is_typed => {
                    report_error(&format!("{}. /reset starts anew", failure::message(&error)));
                    turns.pop();
                    continue;
                }
                prompt => prompt?,
            };
            let mut shown = 0;
            // A letter may take several tokens, and is not known before its last.
            let mut show = |tokens: &[u32], is_whole: bool| {
                let text = self.answerer.text(&self.answerer.answer(tokens.to_vec()).tokens)?;
                let known = if is_whole { &text } else { text.trim_end_matches(char::REPLACEMENT_CHARACTER) };
                print_part(Vec::from_iter(known.get(shown..).unwrap_or_default().split('\t').map(inert)).join("\t"))?;
                shown = shown.max(known.len());
                Ok(text)
            };
            let request = self.answerer.request(index, &prompt);
            let tokens = model.stream(&engine, request, &self.answerer.sampling, |own| show(own, false).map(drop))?;
            turns.push(show(&tokens, true)?);
            print_result("")?;
            if !self.answerer.answer(tokens).is_finished {
                tracing::warn!("the answer was cut (--max-new-tokens)");
            }
        }
        Ok(())
    }
}

pub fn run(flags: &Flags, given: &Given) -> std::result::Result<(), Failure> {
    let chat = Chat::new(flags, given).map_err(Failure::BadInput)?;
    chat.launch.run(|group| chat.talk(flags.system.as_deref(), group))
}
