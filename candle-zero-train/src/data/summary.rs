//! What tokenising found out. It is stored with the tokens, so that a run on cached ones says what the first one said.

use std::collections::BTreeSet;
use std::ops::Range;

use candle_core::{Result, bail};
use serde::{Deserialize, Serialize};

use super::read::Files;

/// What became of the rows of a dataset's files.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct RowCounts {
    /// All rows that are not blank.
    pub read: u64,
    /// Those that lost tokens to the length limit.
    pub cut: u64,
    /// Those that have no target, also after being cut.
    pub nothing_to_learn: u64,
    /// Those with an answer of which only the end is learned.
    pub empty_answers: u64,
    /// Those that are left out because their prompt, response or text is null or an empty cell.
    pub incomplete: u64,
    /// Those that became several samples: long texts, and chats whose template drops from earlier answers.
    pub split: u64,
    /// Those with letters that the tokenizer lacks, which are not learned.
    pub unknown_tokens: u64,
    /// Pairs whose two answers have the same tokens.
    pub equal_answers: u64,
}

impl RowCounts {
    pub(super) fn add(&mut self, other: Self) {
        self.read += other.read;
        self.cut += other.cut;
        self.nothing_to_learn += other.nothing_to_learn;
        self.empty_answers += other.empty_answers;
        self.incomplete += other.incomplete;
        self.split += other.split;
        self.equal_answers += other.equal_answers;
        self.unknown_tokens += other.unknown_tokens;
    }
}

#[derive(Serialize, Deserialize)]
pub(super) enum Note {
    /// About the file with this index. Its name may be another in a later run.
    Fact(usize, String),
    Warning(String),
}

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Summary {
    pub counts: RowCounts,
    pub notes: Vec<Note>,
    /// The tokens that end an answer or a text, of those that are learned.
    pub stop_tokens: BTreeSet<u32>,
    /// The samples of each row that has several, in order.
    pub split_rows: Vec<Range<usize>>,
    /// Under an objective: the samples that make one row of a step, or 0 if they are prompts.
    pub samples_a_row: Option<usize>,
    /// For each prompt, or the first sample of another row to predict for, its row's columns as JSON.
    pub fields: Vec<String>,
    /// Of the rows to predict for that have no sample: how many samples come before each, and its columns as JSON.
    pub empty_rows: Vec<(usize, String)>,
    /// How many samples there are after each file.
    pub file_ends: Vec<usize>,
}

impl Summary {
    /// Tells the user, and fails if nothing would be learned.
    pub fn report(&self, files: &Files, limit: usize) -> Result<()> {
        for note in &self.notes {
            match note {
                Note::Fact(file, fact) => tracing::info!("{}: {fact}", files.sources()[*file]),
                Note::Warning(warning) => tracing::warn!("{warning}"),
            }
        }
        let RowCounts { read, cut, nothing_to_learn, empty_answers, incomplete, split, unknown_tokens, equal_answers } =
            self.counts;
        if split > 0 {
            tracing::info!(
                "{files}: {split} of {read} rows become several samples, so that all of their text is learned"
            );
        }
        let fate = if self.empty_rows.is_empty() { "are left out" } else { "get no answer" };
        let are_incomplete =
            &*format!("have null, NaN or an empty cell for their prompt, response or text, and {fate}");
        for (count, what) in [
            (incomplete, are_incomplete),
            (
                equal_answers,
                "have the same chosen and rejected answer, at least within --max-length, and so prefer nothing",
            ),
            (empty_answers, "have an empty answer, which teaches the model to stop"),
            (unknown_tokens, "have letters that the tokenizer lacks; the unknown token is not learned in their place"),
        ] {
            if count > 0 {
                tracing::warn!("{files}: {count} of {read} rows {what}");
            }
        }
        let were_cut = format!("{cut} of {read} rows were cut to {limit} tokens");
        let lack = if self.samples_a_row.is_some() { "are left out" } else { "have nothing to learn" };
        match (cut, nothing_to_learn) {
            _ if incomplete == read => bail!("{files}: all rows {are_incomplete}"),
            (0, 0) => {}
            (0, all) if all + incomplete == read => {
                bail!("{files}: no row has anything to learn: one needs text, an answer, or a label other than -100")
            }
            (_, all) if all + incomplete == read => {
                bail!("{files}: no row has anything to learn, and {were_cut}: raise --max-length")
            }
            (0, _) => tracing::warn!("{files}: {nothing_to_learn} of {read} rows have nothing to learn"),
            (_, 0) => tracing::warn!("{files}: {were_cut} (--max-length)"),
            _ => tracing::warn!("{files}: {were_cut} (--max-length), and {nothing_to_learn} {lack}"),
        }
        Ok(())
    }
}
