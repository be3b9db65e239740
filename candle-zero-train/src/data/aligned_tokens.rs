//! Makes the rows of preference training and of GRPO into samples.

use candle_zero_models::Sample;

use super::aligned::{AlignedRow, RowKind};
use super::chat::Message;
use super::encoder::Encoded;
use super::{RowCounts, RowResult, Tokenizer};

/// A row one of whose answers has no token within `limit`, or one of whose texts to score passes it, is left out.
pub(super) fn encode(
    row: AlignedRow,
    tokenizer: &Tokenizer,
    kind: Option<RowKind>,
    limit: usize,
) -> RowResult<Encoded> {
    let (is_whole, mut counts) = (kind == Some(RowKind::WholePairs), RowCounts { read: 1, ..RowCounts::default() });
    let mut samples = match row {
        AlignedRow::Prompt(chat, fields) => {
            let ids = tokenizer.question(&chat)?;
            if ids.len() >= limit && kind == Some(RowKind::Prompts) {
                return Err(format!(
                    "the prompt has {} tokens, and the model or --max-length allows only {limit} with the answer: shorten it",
                    ids.len()
                ));
            } else if ids.len() >= limit {
                return Ok(Encoded {
                    counts: RowCounts { cut: 1, nothing_to_learn: 1, ..counts },
                    ..Encoded::default()
                });
            }
            let samples = vec![Sample::new(ids.clone(), ids.into_iter().map(Some).collect())];
            return Ok(Encoded { samples, counts, fields: Some(fields), ..Encoded::default() });
        }
        AlignedRow::Answers(all) => {
            let is_empty = |last: &Message| last.text().trim().is_empty() && last.calls.is_empty();
            counts.empty_answers = all.iter().any(|(chat, _)| chat.messages.last().is_some_and(is_empty)).into();
            let sample = |(chat, value)| {
                let own = match is_whole {
                    true => Sample::new(tokenizer.whole(chat)?, Vec::new()),
                    false => match <[_; 1]>::try_from(tokenizer.chat_samples(chat, limit)?) {
                        Ok([only]) => only.sample,
                        Err(_) => {
                            return Err(
                                "an answer has several turns, of which the chat template drops a part: keep one"
                                    .to_owned(),
                            );
                        }
                    },
                };
                Ok(own.with_value(value))
            };
            all.into_iter().map(sample).collect::<RowResult<Vec<_>>>()?
        }
        AlignedRow::Texts(both) => {
            let sample =
                |(text, value): (String, _)| RowResult::Ok(tokenizer.text_sample(&text)?.sample.with_value(value));
            let mut both = both.into_iter().map(sample).collect::<RowResult<Vec<_>>>()?;
            let [chosen, rejected] = [0, 1].map(|side| &both[side].input_ids[..both[side].input_ids.len() - 1]);
            let shared = chosen.iter().zip(rejected).take_while(|(one, other)| one == other).count();
            both.iter_mut()
                .for_each(|own| if is_whole { own.labels.clear() } else { own.labels[..shared.max(1)].fill(None) });
            both
        }
    };
    for sample in samples.iter_mut().filter(|_| !is_whole) {
        // What follows the answer's end, such as a template's line feed, has no bearing on it.
        let end = sample.labels.iter().rposition(Option::is_some).map_or(0, |last| last + 1);
        counts.cut |= u64::from(end > limit);
        sample.input_ids.truncate(end.min(limit));
        sample.labels.truncate(end.min(limit));
        sample.labels.iter_mut().take(1).for_each(|first| *first = None);
    }
    counts.cut |= u64::from(samples.iter().any(|sample| sample.input_ids.len() > limit));
    let is_usable =
        |own: &Sample| if is_whole { own.input_ids.len() <= limit } else { own.labels.iter().any(Option::is_some) };
    if !samples.iter().all(is_usable) {
        (samples, counts.nothing_to_learn) = (Vec::new(), 1);
    }
    let are_equal = matches!(&samples[..], [chosen, rejected] if chosen.input_ids == rejected.input_ids);
    counts.equal_answers = (are_equal && kind != Some(RowKind::Rewarded)).into();
    Ok(Encoded { samples, counts, ..Encoded::default() })
}
