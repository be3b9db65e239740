//! The flags that add to a base model: LoRA and new tokens.

use candle_zero_models::{Additions, LoraOptions};
use clap::Args;
use serde::Serialize;

use crate::flags::count;

#[derive(Args, Serialize)]
#[command(next_help_heading = "LoRA")]
pub struct LoraFlags {
    /// Freeze the model, and train a LoRA adapter of this rank
    #[arg(long, alias = "lora-rank", value_name = "R", value_parser = count)]
    lora_r: Option<usize>,
    /// The adapter's output is scaled by alpha / r [default: 32]
    #[arg(long, value_name = "ALPHA")]
    lora_alpha: Option<f64>,
    /// Dropout on the adapter's input [default: 0]
    #[arg(long, value_name = "P")]
    lora_dropout: Option<f64>,
    /// The linear layers to adapt, such as q_proj,v_proj, or all-linear [default: PEFT's for the family]
    #[arg(long, value_name = "NAME", value_delimiter = ',', num_args = 1.., value_parser = name)]
    lora_target_modules: Vec<String>,
    /// Modules to train whole and save with the adapter, such as lm_head
    #[arg(long, value_name = "NAME", value_delimiter = ',', num_args = 1.., value_parser = name)]
    lora_modules_to_save: Vec<String>,
}

/// One of a list that may have spaces after its commas.
fn name(text: &str) -> Result<String, &'static str> {
    Some(text.trim().to_owned()).filter(|name| !name.is_empty()).ok_or("a name must not be empty")
}

impl LoraFlags {
    pub fn options(&self) -> LoraOptions {
        let mut options = LoraOptions::default();
        (options.rank, options.alpha, options.dropout) = (self.lora_r, self.lora_alpha, self.lora_dropout);
        options.target_modules = self.lora_target_modules.clone();
        options.modules_to_save = self.lora_modules_to_save.clone();
        options
    }
}

#[derive(Args, Serialize)]
#[command(next_help_heading = "Additions to the model")]
pub struct AdditionFlags {
    /// Go on training this PEFT adapter
    #[arg(long, value_name = "DIR_OR_HUB_ID")]
    adapter: Option<String>,
    /// Tokens to add to the tokenizer, the embedding and the head
    #[arg(long, value_name = "TOKEN", value_delimiter = ',', value_parser = name)]
    add_tokens: Vec<String>,
    /// The same for tokens that decoding leaves out, such as a chat template's markers
    #[arg(long, value_name = "TOKEN", value_delimiter = ',', value_parser = name)]
    add_special_tokens: Vec<String>,
}

impl AdditionFlags {
    pub fn apply(&self, additions: &mut Additions) {
        additions.adapter = self.adapter.clone();
        (additions.tokens, additions.special_tokens) = (self.add_tokens.clone(), self.add_special_tokens.clone());
    }
}
