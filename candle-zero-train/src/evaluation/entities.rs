//! Precision, recall and F1 of whole entities, as CoNLL's script and seqeval's default have them.

use std::ops::Range;

use super::classes::{Counts, named};

/// A class that is a part of an entity.
struct Tag {
    kind: String,
    /// Whether it may go on with an entity that has begun.
    continues: bool,
    /// Whether its entity may go on after it.
    stays_open: bool,
}

pub(super) struct Entities {
    /// For each class.
    tags: Vec<Option<Tag>>,
    /// The classes of the sentence so far: those wanted, and those predicted.
    sentence: [Vec<usize>; 2],
    counts: Counts,
}

impl Entities {
    /// `None` unless the classes are named as in IOB, IOBES or BILOU.
    pub fn of(classes: &[String]) -> Option<Self> {
        let tag = |name: &String| {
            let (place, kind) = name.split_once(['-', '_']).unwrap_or((name, ""));
            let (continues, stays_open) = match place {
                "O" | "o" if kind.is_empty() => return Some(None),
                "B" | "b" => (false, true),
                "I" | "i" => (true, true),
                "E" | "e" | "L" | "l" => (true, false),
                "S" | "s" | "U" | "u" => (false, false),
                _ => return None,
            };
            Some(Some(Tag { kind: kind.to_owned(), continues, stays_open }))
        };
        let tags = classes.iter().map(tag).collect::<Option<_>>()?;
        Some(Self { tags, sentence: Default::default(), counts: Counts::default() })
    }

    pub fn add(&mut self, label: usize, predicted: usize) {
        self.sentence.iter_mut().zip([label, predicted]).for_each(|(classes, class)| classes.push(class));
    }

    pub fn end_sentence(&mut self) {
        let [wanted, predicted] = std::mem::take(&mut self.sentence).map(|classes| spans(&self.tags, &classes));
        let is_wanted = |own: &&(Range<usize>, &str)| {
            wanted.binary_search_by_key(&own.0.start, |other| other.0.start).is_ok_and(|at| wanted[at] == **own)
        };
        self.counts.correct += predicted.iter().filter(is_wanted).count();
        self.counts.predicted += predicted.len();
        self.counts.wanted += wanted.len();
    }

    pub fn scores(mut self) -> Vec<(&'static str, f64)> {
        self.end_sentence();
        named(self.counts.shares())
    }
}

/// Each entity's words and kind. A tag that cannot continue one begins one, even if it is `I`.
fn spans<'a>(tags: &'a [Option<Tag>], classes: &[usize]) -> Vec<(Range<usize>, &'a str)> {
    let (mut all, mut is_open) = (Vec::<(Range<usize>, &str)>::new(), false);
    for (at, tag) in classes.iter().map(|&class| tags[class].as_ref()).enumerate() {
        match (tag, all.last_mut()) {
            (Some(tag), Some((words, kind))) if is_open && tag.continues && tag.kind == *kind => words.end += 1,
            (Some(tag), _) => all.push((at..at + 1, &tag.kind)),
            (None, _) => {}
        }
        is_open = tag.is_some_and(|tag| tag.stays_open);
    }
    all
}
