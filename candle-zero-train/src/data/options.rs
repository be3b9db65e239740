//! How a dataset is read.

use std::path::PathBuf;
use std::time::SystemTime;

use candle_core::{Result, bail};
use candle_zero_models::Task;

/// How [`Dataset::load`](super::Dataset::load) reads its files.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct DataOptions {
    /// Inputs, and an encoder-decoder's targets, are cut to this many tokens. By default, the model's own limit.
    pub max_length: Option<usize>,
    /// The column of the prompts, if it has no usual name.
    pub prompt_column: Option<String>,
    /// The column of the responses, if it has no usual name.
    pub response_column: Option<String>,
    /// The column of the text, if it has no usual name. A classifier takes two for a pair of texts.
    pub text_columns: Vec<String>,
    /// The column of a classifier's labels, if it has no usual name.
    pub label_column: Option<String>,
    /// The share of a row's tokens that a model of masked words predicts. By default 0.15.
    pub mask_share: Option<f64>,
    /// Keep the tokens of any dataset in this folder. By default only those of large ones are kept, in
    /// `~/.cache/candle-zero/tokens`.
    pub cache_dir: Option<PathBuf>,
    /// What a chat template that writes the date takes for the present. For a resumed run, that run's first start.
    pub time: Option<SystemTime>,
}

impl DataOptions {
    pub(super) fn names_a_pair(&self) -> bool {
        self.prompt_column.is_some() || self.response_column.is_some()
    }

    /// A column that the task cannot use is an error, since the run would not learn what was meant.
    pub(super) fn check(&self, task: Task) -> Result<()> {
        let classifies = matches!(task, Task::Classification { .. });
        if self.max_length == Some(0) {
            bail!("--max-length must be at least 1")
        }
        if let Some(share) = self.mask_share.filter(|share| !(*share > 0.0 && *share <= 1.0)) {
            bail!("--mlm-probability must be above 0 and at most 1, not {share}")
        }
        if self.names_a_pair() && !matches!(task, Task::Causal | Task::SequenceToSequence) {
            bail!("this model writes no responses: use --text-column in place of --prompt-column and --response-column")
        }
        if self.names_a_pair() && !self.text_columns.is_empty() {
            bail!("give either --text-column, or --prompt-column and --response-column")
        }
        if self.text_columns.len() > 1 + usize::from(classifies) {
            bail!("--text-column takes one column, or two for a classifier of pairs")
        }
        if self.label_column.is_some() && !classifies {
            bail!("--label-column is for a classifier, which this model is not: add --task classification")
        }
        if self.mask_share.is_some() && !matches!(task, Task::MaskedWords | Task::PreTraining) {
            tracing::warn!("--mlm-probability has no effect: this model does not learn masked words");
        }
        Ok(())
    }
}
