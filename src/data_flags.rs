//! The flags that say how a dataset is read.

use std::path::PathBuf;

use candle_zero_models::BertTask;
use candle_zero_train::{ChatTemplate, DataOptions, TrainConfig};
use clap::{Args, ValueEnum};
use serde::{Serialize, Serializer};
use serde_json::{Map, Value};

use crate::flags::count;

#[derive(Clone, Copy, ValueEnum, Serialize)]
#[serde(rename_all = "kebab-case")]
enum TaskName {
    #[value(alias = "mlm")]
    MaskedWords,
    #[value(alias = "pre-training")]
    Pretraining,
    Classification,
}

#[derive(Args, Serialize)]
#[command(next_help_heading = "Data")]
pub struct DataFlags {
    /// Take the rows in file order
    #[arg(long)]
    no_shuffle: bool,
    /// Split plain text into rows of this many tokens, and cut other rows to it [default: the model's limit]
    #[arg(long, value_name = "TOKENS", value_parser = count)]
    max_length: Option<usize>,
    /// Fill each row with samples up to --max-length; they do not see each other
    #[arg(long)]
    packing: bool,
    /// The column of the prompts, if it has no usual name
    #[arg(long, value_name = "NAME")]
    prompt_column: Option<String>,
    /// The column of the responses, if it has no usual name
    #[arg(long, value_name = "NAME")]
    response_column: Option<String>,
    /// The column of the text, if it has no usual name; two for a classifier of pairs
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    #[serde(serialize_with = "one_or_list")]
    text_column: Vec<String>,
    /// The column of a classifier's labels, if it has no usual name
    #[arg(long, value_name = "NAME")]
    label_column: Option<String>,
    /// Columns, and keys of messages, that are not needed; any other that is not used stops the run
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    #[serde(serialize_with = "one_or_list")]
    ignore_columns: Vec<String>,
    #[command(flatten)]
    #[serde(flatten)]
    template: TemplateFlags,
    /// What a BERT learns [default: what its configuration's `architectures` says]
    #[arg(long, ignore_case = true)]
    task: Option<TaskName>,
    /// Make a BERT a classifier with these classes [default for a new one: the data's labels]
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    #[serde(serialize_with = "one_or_list")]
    labels: Vec<String>,
    /// The share of words that BERT predicts [default: 0.15]
    #[arg(long, value_name = "SHARE")]
    mlm_probability: Option<f64>,
    /// Rows to evaluate on after the last step
    #[arg(long, value_name = "FILE", num_args = 1..)]
    #[serde(serialize_with = "one_or_list")]
    eval_data: Vec<PathBuf>,
    /// Hold out this share of --data to evaluate on, such as 0.05
    #[arg(long, value_name = "SHARE")]
    eval_share: Option<f64>,
    /// Keep the tokens here for later runs [default for large files: ~/.cache/candle-zero/tokens]
    #[arg(long, value_name = "DIR")]
    cache_dir: Option<PathBuf>,
}

#[derive(Args, Serialize)]
pub struct TemplateFlags {
    /// A Jinja template in place of the model's, or none to join prompt and completion as they are
    #[arg(long, alias = "chat-template-path", value_name = "FILE|none")]
    chat_template: Option<PathBuf>,
    /// Variables for the chat template, such as '{"enable_thinking": false}'
    #[arg(long, value_name = "JSON", value_parser = json_object)]
    chat_template_kwargs: Option<Map<String, Value>>,
}

fn json_object(text: &str) -> Result<Map<String, Value>, String> {
    serde_json::from_str(text)
        .map_err(|error| format!("it must be a JSON object, such as {{\"key\": false}} ({error})"))
}

impl TemplateFlags {
    pub fn apply(&self, options: &mut DataOptions) {
        let is_none = |file: &PathBuf| file.as_os_str().eq_ignore_ascii_case("none");
        options.chat_template = self
            .chat_template
            .clone()
            .map(|file| if is_none(&file) { ChatTemplate::None } else { ChatTemplate::File(file) });
        options.chat_template_kwargs = self.chat_template_kwargs.clone().unwrap_or_default();
    }
}

impl DataFlags {
    pub fn apply(&self, config: &mut TrainConfig) {
        let options = &mut config.data_options;
        options.max_length = self.max_length;
        options.prompt_column = self.prompt_column.clone();
        options.response_column = self.response_column.clone();
        options.text_columns = self.text_column.clone();
        options.label_column = self.label_column.clone();
        options.ignored_columns = self.ignore_columns.clone();
        self.template.apply(options);
        options.mask_share = self.mlm_probability;
        options.cache_dir = self.cache_dir.clone();
        config.additions.task = self.task.map(|name| match name {
            TaskName::MaskedWords => BertTask::MaskedWords,
            TaskName::Pretraining => BertTask::PreTraining,
            TaskName::Classification => BertTask::Classification,
        });
        config.additions.labels = self.labels.iter().map(|name| name.trim().to_owned()).collect();
        config.shuffle = !self.no_shuffle;
        config.packing = self.packing;
        config.eval_data = self.eval_data.clone();
        config.eval_share = self.eval_share;
    }
}

/// A flag that may be repeated, as it was given: not at all, once, or as a list.
pub fn one_or_list<S: Serializer>(values: &[impl Serialize], serializer: S) -> Result<S::Ok, S::Error> {
    match values {
        [] | [_] => values.first().serialize(serializer),
        _ => values.serialize(serializer),
    }
}
