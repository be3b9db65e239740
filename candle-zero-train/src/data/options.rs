//! How a dataset is read.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use candle_core::{Error, Result, bail};
use candle_zero_models::{ModelFolder, Task};
use serde_json::{Map, Value};

use super::RowKind;
use super::chat::check_variables;
use super::read::unreadable;

/// A chat template takes some kilobytes.
const MAX_TEMPLATE_BYTES: u64 = 4 << 20;

/// What takes the place of the model's own chat template.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum ChatTemplate {
    /// No template: a prompt and its response are joined as they are, and EOS follows.
    None,
    /// A Jinja template, or a JSON file that has one under `chat_template`, such as a `tokenizer_config.json`.
    File(PathBuf),
}

/// How [`Dataset::load`](super::Dataset::load) reads its files.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct DataOptions {
    /// Plain text is split into samples of this many tokens, and other rows are cut to it. By default, the model's own
    /// limit.
    pub max_length: Option<usize>,
    /// The column of the prompts, if it has no usual name.
    pub prompt_column: Option<String>,
    /// The column of the responses, if it has no usual name.
    pub response_column: Option<String>,
    /// The column of the text, if it has no usual name. A classifier takes two for a pair of texts.
    pub text_columns: Vec<String>,
    /// The column of a classifier's labels, if it has no usual name.
    pub label_column: Option<String>,
    /// Columns, and keys of messages, to leave out. Any other that is not used and may matter is an error.
    pub ignored_columns: Vec<String>,
    /// By default, the model's own.
    pub chat_template: Option<ChatTemplate>,
    /// Variables for the chat template, such as `enable_thinking`. A row's own `chat_template_kwargs` win over them.
    pub chat_template_kwargs: Map<String, Value>,
    /// The share of a row's tokens that a model of masked words predicts. By default [`MASK_SHARE`](Self::MASK_SHARE).
    pub mask_share: Option<f64>,
    /// Keep the tokens of any dataset in this folder. By default only those of large ones are kept, in
    /// `~/.cache/candle-zero/tokens`.
    pub cache_dir: Option<PathBuf>,
    /// What a chat template that writes the date takes for the present. For a resumed run, that run's first start.
    pub time: Option<SystemTime>,
    /// For a run that began with a checkpoint of format 1, whose place in the data counts the samples of that time:
    /// a long `text` is cut, and the pieces of a paragraph share no token.
    pub(crate) cuts_text: bool,
    /// What the objective needs of a row, unless that is a supervised sample.
    pub(crate) rows: Option<RowKind>,
}

impl DataOptions {
    /// Whether a column of this name becomes a part of the prompt.
    pub(crate) fn joins_to_prompt(&self, column: &str) -> bool {
        let is_it = |name: &str| super::same(name, column);
        self.prompt_column.is_none()
            && super::columns::CONTEXTS.into_iter().any(is_it)
            && !self.ignored_columns.iter().any(|name| is_it(name))
    }

    /// BERT's own.
    pub const MASK_SHARE: f64 = 0.15;

    pub(super) fn names_a_pair(&self) -> bool {
        self.prompt_column.is_some() || self.response_column.is_some()
    }

    /// `model` with the chat template that these options choose.
    pub(super) fn with_template(&self, model: &ModelFolder) -> Result<ModelFolder> {
        check_variables(&self.chat_template_kwargs)
            .map_err(|problem| Error::msg(format!("--chat-template-kwargs {problem}")))?;
        let mut model = model.clone();
        match &self.chat_template {
            None => {}
            Some(ChatTemplate::None) => model.set_chat_template(None)?,
            Some(ChatTemplate::File(file)) => model.set_chat_template(Some((&read_template(file)?, file)))?,
        }
        Ok(model)
    }

    /// A column that the task cannot use is an error, since the run would not learn what was meant.
    pub(super) fn check(&self, task: Task) -> Result<()> {
        let task = if self.rows == Some(RowKind::WholePairs) { Task::Causal } else { task };
        let is_labelled = self.rows == Some(RowKind::Labelled);
        let classifies = matches!(task, Task::Classification { .. } | Task::Regression);
        let reads_texts = self.rows.is_none() || (self.rows == Some(RowKind::Prompts) && !task.writes_text());
        if !reads_texts && (!self.text_columns.is_empty() || (self.response_column.is_some() && !is_labelled)) {
            bail!("--text-column and --response-column name no part of these rows: only --prompt-column does")
        }
        if self.max_length == Some(0) {
            bail!("--max-length must be at least 1")
        }
        if let Some(share) = self.mask_share.filter(|share| !(*share > 0.0 && *share <= 1.0)) {
            bail!("--mlm-probability must be above 0 and at most 1, not {share}")
        }
        if self.names_a_pair() && !task.writes_text() {
            bail!("this model writes no responses: use --text-column in place of --prompt-column and --response-column")
        }
        if self.names_a_pair() && !self.text_columns.is_empty() {
            bail!("give either --text-column, or --prompt-column and --response-column")
        }
        if self.text_columns.len() > 1 + usize::from(classifies) && task != Task::Embedding {
            bail!("--text-column takes one column, or two for a classifier of pairs")
        }
        if self.label_column.is_some()
            && !classifies
            && !is_labelled
            && !matches!(task, Task::TokenClassification { .. })
        {
            bail!("--label-column is for a classifier, which this model is not: add --task classification")
        }
        if matches!(self.chat_template, Some(ChatTemplate::File(_))) && task != Task::Causal {
            bail!("--chat-template is for a decoder-only model, which this one is not")
        }
        if self.mask_share.is_some() && !task.masks_words() {
            tracing::warn!("--mlm-probability has no effect: this model does not learn masked words");
        }
        Ok(())
    }
}

fn read_template(file: &Path) -> Result<String> {
    let mut source = String::new();
    let read = |opened: File| {
        encoding_rs_io::DecodeReaderBytes::new(opened).take(MAX_TEMPLATE_BYTES).read_to_string(&mut source)
    };
    if File::open(file).and_then(read).map_err(|error| unreadable(file, error))? as u64 == MAX_TEMPLATE_BYTES {
        bail!("{} is no chat template: it passes the limit of {} MiB", file.display(), MAX_TEMPLATE_BYTES >> 20)
    }
    match serde_json::from_str::<Map<String, Value>>(&source) {
        Err(_) => Ok(source),
        Ok(settings) => match settings.get("chat_template") {
            Some(Value::String(source)) => Ok(source.clone()),
            _ => bail!("{} is JSON, but has no text under `chat_template`", file.display()),
        },
    }
}
