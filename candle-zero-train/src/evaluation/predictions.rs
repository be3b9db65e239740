//! What a model makes of each row of some files.

use candle_core::{Result, bail};
use candle_zero::Engine;
use candle_zero_models::{Model, Sample, Task};
use serde_json::{Value, json};

use super::pass::{self, Output};
use super::{Answerer, Inference};
use crate::data::{Classes, Record, add_column, written};
use crate::{Dataset, contrastive};

const BROKEN: &str = "the model's outputs are not finite: its weights may be broken";

/// A row's new columns, of which the first is the prediction itself.
type Columns = Vec<(&'static str, Value)>;

/// Rows to predict for.
pub struct Predictor {
    data: Dataset,
    classes: Vec<String>,
    /// If the model writes text.
    pub answerer: Option<Answerer>,
    /// The column that gets the predictions.
    pub column: &'static str,
    /// The name for one which a row has already, in the place of `earlier_NAME`.
    pub given_column: Option<&'static str>,
}

impl Predictor {
    pub(super) fn new(own: &Inference) -> Result<Self> {
        let (Inference { config, source }, task) = (own, own.source.spec.task());
        if task.masks_words() {
            bail!("a model of masked words predicts nothing for a whole row: fine-tune it, or give --task embedding");
        }
        if config.generation_max_length.is_some() && !task.writes_text() {
            tracing::warn!("--max-new-tokens has no effect: this model writes no text");
        }
        let data = Dataset::load_prompts(&config.data, &source.folder, &config.data_options)?;
        let answerer = task.writes_text().then(|| own.answerer()).transpose()?;
        let column = if task == Task::Embedding { "embedding" } else { "prediction" };
        Ok(Self { data, classes: Classes::of(source.folder.config(), task).0, answerer, column, given_column: None })
    }

    /// Gives `take` each row in order, as a line of JSON with its own columns and the new ones. Every rank must call it.
    pub fn run(
        &self,
        engine: &Engine,
        model: &Model,
        rows_each: usize,
        mut take: impl FnMut(String) -> Result<()>,
    ) -> Result<()> {
        let data = &self.data;
        let mut write = |mut row: Record, mut new: Columns| {
            new[0].0 = self.column;
            if let Some((name, given)) = self.given_column.and_then(|name| Some((name, row.shift_remove(self.column)?)))
            {
                add_column(&mut row, name, given);
            }
            new.into_iter().for_each(|(name, value)| add_column(&mut row, name, value));
            take(written(&row.into()))
        };
        let mut empty_rows = data.empty_rows().peekable();
        // `first` is a row's first sample. Without columns, it is the end.
        let mut row = |first: usize, new: Option<Columns>| {
            while let Some((_, fields)) = empty_rows.next_if(|(before, _)| *before <= first) {
                write(fields, vec![("", Value::Null)])?;
            }
            new.map_or(Ok(()), |new| write(data.fields(first), new))
        };
        let each = |first, new| row(first, Some(new));
        match (&self.answerer, model.spec().task()) {
            (Some(answerer), _) => self.answers(answerer, engine, model, each),
            (None, Task::Embedding) => self.embeddings(engine, model, rows_each, each),
            (None, _) => self.outputs(engine, model, rows_each, each),
        }?;
        row(data.len(), None)
    }

    fn answers(
        &self,
        answerer: &Answerer,
        engine: &Engine,
        model: &Model,
        mut take: impl FnMut(usize, Columns) -> Result<()>,
    ) -> Result<()> {
        let (mut cut, len) = (0, self.data.len());
        answerer.answer_all(
            engine,
            model,
            len,
            |index| self.data.sample(index).input_ids,
            |index, answer| {
                cut += usize::from(!answer.is_finished);
                let text = answerer.tokenizer.as_ref().map(|own| own.decode(&answer.tokens)).transpose()?;
                let reason = if answer.is_finished { "stop" } else { "length" };
                take(
                    index,
                    vec![("", text.map_or(json!(answer.tokens), Value::from)), ("finish_reason", reason.into())],
                )
            },
        )?;
        if cut > 0 && engine.group().rank() == 0 {
            tracing::warn!("{cut} of {len} answers were cut (--max-new-tokens)");
        }
        Ok(())
    }

    fn embeddings(
        &self,
        engine: &Engine,
        model: &Model,
        rows_each: usize,
        mut take: impl FnMut(usize, Columns) -> Result<()>,
    ) -> Result<()> {
        let normalizes = model.spec().sentence_modules().is_some_and(|modules| modules.normalizes);
        let size = rows_each.saturating_mul(engine.group().size());
        for first in (0..self.data.len()).step_by(size) {
            let samples = Vec::from_iter((first..self.data.len()).take(size).map(|index| self.data.sample(index)));
            let all = contrastive::embed_all(engine, model, &samples, rows_each)?;
            let all = if normalizes { contrastive::normalized(&all)? } else { all };
            for (index, own) in (first..).zip(all.to_vec2::<f32>()?) {
                if !own.iter().all(|value| value.is_finite()) {
                    bail!("{BROKEN}");
                }
                take(index, vec![("", own.into_iter().map(number).collect())])?;
            }
        }
        Ok(())
    }

    fn outputs(
        &self,
        engine: &Engine,
        model: &Model,
        rows_each: usize,
        mut take: impl FnMut(usize, Columns) -> Result<()>,
    ) -> Result<()> {
        let (data, task) = (&self.data, model.spec().task());
        // A head is only asked where there is a label.
        let labelled = |index| {
            let Sample { input_ids, labels, token_types, .. } = data.sample(index);
            let own = Sample::new(input_ids, labels.iter().map(|word| word.map(|_| 0)).collect())
                .with_token_types(token_types);
            own.with_class(task.classes().map(|_| 0)).with_value((task == Task::Regression).then_some(0.0))
        };
        let (mut rows, mut tags) = (data.rows().peekable(), Vec::new());
        let name = |output: &Output| Value::from(&*self.classes[output.class]);
        let each = |index: usize, _: &Sample, outputs: &[Output]| match task {
            Task::Regression => take(index, vec![("", number(outputs[0].number))]),
            Task::Classification { .. } => {
                take(index, vec![("", name(&outputs[0])), ("probability", number(outputs[0].number))])
            }
            _ => {
                let Sample { labels: words, class: count, .. } = data.sample(index);
                tags.resize(count.unwrap_or(0) as usize, Value::Null);
                words.iter().flatten().zip(outputs).for_each(|(&word, output)| tags[word as usize] = name(output));
                let ended = rows.next_if(|row| row.end == index + 1);
                ended.map_or(Ok(()), |row| take(row.start, vec![("", std::mem::take(&mut tags).into())]))
            }
        };
        match pass::with_outputs(engine, model, data.len(), labelled, rows_each, each)? {
            Some(loss) if !loss.is_finite() => bail!("{BROKEN}"),
            _ => Ok(()),
        }
    }
}

fn number(value: f32) -> Value {
    crate::widened(value).into()
}
