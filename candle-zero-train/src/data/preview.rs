//! One sample as the model sees it, for a person to check.

use candle_core::{Error, Result};
use candle_zero_models::{ModelFolder, Sample, Task};

use super::classes::Classes;
use super::{Dataset, Tokenizer};

/// Of a longer run of learned or of unlearned text, only the two ends are shown.
const LONGEST_RUN: usize = 2000;

impl Dataset {
    /// The first sample that has something to learn, as text or, if `model` has no tokenizer, as ids. Of a pair, it is both.
    ///
    /// What is learned stands ⟦between these⟧. A masked word is shown with its label, as ⟦`[MASK]` → word⟧, and a
    /// target or a class comes after an arrow on a line of its own. Control characters other than the line feed are
    /// escaped, so the text is safe to print.
    pub fn preview(&self, model: &ModelFolder) -> Result<String> {
        let task = Task::of(model.config())?;
        let sample = self.first_to_learn(task).ok_or_else(|| Error::msg("no sample has anything to learn"))?;
        let spelling = Spelling(model.has_tokenizer().then(|| Tokenizer::open(model)).transpose()?);
        let samples = if self.samples_a_row() > 1 { vec![self.sample(0), self.sample(1)] } else { vec![sample] };
        let shown = samples.iter().map(|sample| self.shown(sample, model, task, &spelling));
        Ok(shown.collect::<Result<Vec<_>>>()?.join("\n\n"))
    }

    fn shown(&self, sample: &Sample, model: &ModelFolder, task: Task, spelling: &Spelling) -> Result<String> {
        let (ids, labels) = (&sample.input_ids, &sample.labels);
        let mut text = match task {
            _ if self.has_prompts() => spelling.marked(ids, &[])?,
            Task::Classification { .. } | Task::Regression | Task::Embedding => spelling.marked(ids, &[])?,
            Task::TokenClassification { .. } => {
                let Classes(names) = Classes::of(model.config(), task);
                let name = |label: &Option<u32>| label.and_then(|class| names.get(class as usize));
                let token = |(id, label): (&u32, _)| {
                    let word = spelling.marked(&[*id], &[])?;
                    Ok(name(label).map_or(word.clone(), |name| format!("⟦{word} → {name}⟧")))
                };
                ids.iter().zip(labels).map(token).collect::<Result<Vec<_>>>()?.join(" ")
            }
            Task::SequenceToSequence => {
                let target: Vec<_> = labels.iter().flatten().copied().collect();
                format!("{}\n→ ⟦{}⟧", spelling.marked(ids, &[])?, spelling.marked(&target, &[])?)
            }
            // Nothing comes before the first token to predict it from.
            Task::Causal => spelling.marked(ids, &[&[None], &labels[1..]].concat())?,
            // Masked words are predicted where they stand.
            _ => spelling.marked(ids, labels)?,
        };
        let class = sample.class.and_then(|class| Classes::of(model.config(), task).0.get(class as usize).cloned());
        if let Some(name) = class.or(sample.value.map(|value| value.to_string())) {
            text += &format!("\n→ ⟦{name}⟧");
        }
        Ok(inert(&text))
    }
}

struct Spelling(Option<Tokenizer>);

impl Spelling {
    fn text(&self, ids: &[u32]) -> Result<String> {
        match &self.0 {
            Some(tokenizer) => tokenizer.spelled(ids),
            None => Ok(ids.iter().map(u32::to_string).collect::<Vec<_>>().join(" ")),
        }
    }

    /// `ids` with each run of labelled tokens marked, and with its labels if they are other tokens.
    fn marked(&self, ids: &[u32], labels: &[Option<u32>]) -> Result<String> {
        let label = |place: usize| labels.get(place).copied().flatten();
        let places: Vec<_> = (0..ids.len()).collect();
        let mut text = String::new();
        for run in places.chunk_by(|&one, &next| label(one).is_some() == label(next).is_some()) {
            let (start, end) = (run[0], run[0] + run.len());
            // Whether a token begins with a space depends on there being one before it.
            let before = start.saturating_sub(1);
            let shown = match self.text(&ids[before..end])?.strip_prefix(&self.text(&ids[before..start])?) {
                Some(shown) => shortened(shown),
                None => shortened(&self.text(&ids[start..end])?),
            };
            let wanted: Vec<_> = (start..end).filter_map(label).collect();
            text += &match &wanted[..] {
                [] => shown,
                wanted if wanted == &ids[start..end] => format!("⟦{shown}⟧"),
                wanted => format!("⟦{shown} → {}⟧", shortened(&self.text(wanted)?)),
            };
        }
        Ok(text)
    }
}

fn shortened(text: &str) -> String {
    if text.len() <= LONGEST_RUN {
        return text.to_owned();
    }
    let (head, tail) =
        (text.floor_char_boundary(LONGEST_RUN / 2), text.ceil_char_boundary(text.len() - LONGEST_RUN / 2));
    format!("{} … ({} more characters) … {}", &text[..head], text[head..tail].chars().count(), &text[tail..])
}

/// Escapes what a terminal would act on: control characters, and those that turn the direction of writing.
pub fn inert(text: &str) -> String {
    let acts =
        |c: char| (c.is_control() && c != '\n') || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    text.chars().map(|c| if acts(c) { c.escape_default().to_string() } else { c.to_string() }).collect()
}
