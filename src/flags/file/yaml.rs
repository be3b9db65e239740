//! YAML with the line of each key, and with each scalar as it is written: `007` may be a folder's name.

use std::collections::HashMap;

use saphyr_parser::{Event, Parser, ScalarStyle, StrInput, Tag};
use serde_json::Value;

use super::document::{Entry, Fault, Node};

const MAX_DEPTH: usize = 16;
/// Of all values, with aliases written out.
const MAX_BYTES: usize = 4 << 20;
/// What a value costs besides its text.
const NODE_BYTES: usize = 32;

pub fn parse(text: &str) -> Result<Node, Fault> {
    let mut reader = Reader { parser: Parser::new_from_str(text), line: 1, anchors: HashMap::new(), bytes: 0 };
    let mut root = None;
    loop {
        match reader.next()? {
            Event::StreamEnd => return Ok(root.unwrap_or(Node::Mapping(Vec::new()))),
            Event::StreamStart | Event::DocumentStart(_) | Event::DocumentEnd | Event::Nothing => {}
            start => {
                let line = reader.line;
                match reader.node(start, 0)? {
                    Node::Scalar(_, Value::Null) => {}
                    node if root.is_none() => root = Some(node),
                    _ => return Err(Fault(Some(line), "a second document starts here: keep one".to_owned())),
                }
            }
        }
    }
}

struct Reader<'a> {
    parser: Parser<'a, StrInput<'a>>,
    /// Of the last event.
    line: usize,
    /// Each with its bytes.
    anchors: HashMap<usize, (Node, usize)>,
    bytes: usize,
}

impl<'a> Reader<'a> {
    fn fault(&self, reason: &str) -> Fault {
        Fault(Some(self.line), reason.to_owned())
    }

    fn next(&mut self) -> Result<Event<'a>, Fault> {
        let next = self.parser.next_event().ok_or_else(|| self.fault("this is not valid YAML: it ends too early"))?;
        let (event, span) = next
            .map_err(|error| Fault(Some(error.marker().line()), format!("this is not valid YAML: {}", error.info())))?;
        self.line = span.start.line();
        Ok(event)
    }

    fn count(&mut self, bytes: usize) -> Result<(), Fault> {
        self.bytes += bytes;
        if self.bytes > MAX_BYTES {
            Err(self.fault("it has more than 4 MiB of values, with its aliases"))
        } else {
            Ok(())
        }
    }

    /// The value that begins with `start`.
    fn node(&mut self, start: Event<'a>, depth: usize) -> Result<Node, Fault> {
        if depth > MAX_DEPTH {
            return Err(self.fault(&format!("it is nested more than {MAX_DEPTH} levels deep")));
        }
        let before = self.bytes;
        self.count(NODE_BYTES)?;
        let (node, anchor) = match start {
            Event::Scalar(.., Some(tag)) | Event::SequenceStart(_, Some(tag)) | Event::MappingStart(_, Some(tag))
                if !is_plain_data(&tag) =>
            {
                return Err(self.fault("this value has a tag that only another program knows: write the value itself"));
            }
            Event::Scalar(text, style, anchor, tag) => {
                self.count(text.len())?;
                let is_text = tag.map_or(style != ScalarStyle::Plain, |tag| tag.suffix == "str");
                let value = if is_text { text.as_ref().into() } else { meaning(&text) };
                (Node::Scalar(text.into_owned(), value), anchor)
            }
            Event::SequenceStart(anchor, _) => (self.list(depth + 1)?, anchor),
            Event::MappingStart(anchor, _) => (self.mapping(depth + 1)?, anchor),
            Event::Alias(anchor) => {
                let (node, bytes) =
                    self.anchors.get(&anchor).cloned().ok_or_else(|| self.fault("a value holds itself"))?;
                return self.count(bytes).map(|()| node);
            }
            _ => return Err(self.fault("this is not valid YAML: a value is missing")),
        };
        // The parser numbers anchors from 1.
        if anchor > 0 {
            self.anchors.insert(anchor, (node.clone(), self.bytes - before));
        }
        Ok(node)
    }

    fn list(&mut self, depth: usize) -> Result<Node, Fault> {
        let mut items = Vec::new();
        loop {
            match self.next()? {
                Event::SequenceEnd => return Ok(Node::List(items)),
                start => items.push(self.node(start, depth)?),
            }
        }
    }

    fn mapping(&mut self, depth: usize) -> Result<Node, Fault> {
        let mut entries = Vec::new();
        loop {
            let (start, line) = match self.next()? {
                Event::MappingEnd => return Ok(Node::Mapping(entries)),
                start => (start, self.line),
            };
            let Node::Scalar(key, _) = self.node(start, depth)? else { return Err(self.fault("a key must be a name")) };
            let start = self.next()?;
            entries.push(Entry { key, line, value: self.node(start, depth)? });
        }
    }
}

fn is_plain_data(tag: &Tag) -> bool {
    tag.is_yaml_core_schema() && ["str", "int", "float", "bool", "null", "seq", "map"].contains(&tag.suffix.as_str())
}

/// Of a scalar without quotes. Files are written for Python's reader, to which `yes` is true and `1_000` a number.
fn meaning(text: &str) -> Value {
    match text.to_lowercase().as_str() {
        "" | "~" | "null" => Value::Null,
        "true" | "yes" | "on" => true.into(),
        "false" | "no" | "off" => false.into(),
        _ if text.starts_with('_') => text.into(),
        _ => {
            let digits = text.replace('_', "");
            let real = || digits.parse().ok().filter(|real: &f64| real.is_finite()).map(Value::from);
            digits.parse::<i64>().ok().map(Value::from).or_else(real).unwrap_or(text.into())
        }
    }
}
