//! JSON with the line of each key, which serde_json's own values lack.

use std::cell::Cell;
use std::fmt;
use std::io::Read;

use serde::de::{DeserializeSeed, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::Value;

use super::document::{Entry, Fault, Node};

pub fn parse(text: &str) -> Result<Node, Fault> {
    let (text, line) = (strict(text), Cell::new(1));
    let mut input = serde_json::Deserializer::from_reader(Counting { rest: text.as_bytes(), line: &line });
    // Any value is taken, so these are errors of syntax, which quote nothing. serde_json limits the depth.
    let root = Nodes(&line).deserialize(&mut input).and_then(|root| input.end().map(|()| root));
    root.map_err(|error| Fault(Some(error.line()), format!("this is not valid JSON: {error}")))
}

/// Without lines of comment, and without a comma at the end of a list's last line. No string spans lines.
fn strict(text: &str) -> String {
    let (mut lines, mut closes) = (Vec::new(), false);
    for line in text.lines().rev().map(str::trim_end) {
        let line = if line.trim_start().starts_with("//") { "" } else { line };
        lines.push(line.strip_suffix(',').filter(|_| closes).unwrap_or(line));
        closes = line.trim_start().starts_with([']', '}']) || (closes && line.is_empty());
    }
    lines.reverse();
    lines.join("\n")
}

/// serde_json reads a byte at a time, so this knows which line it is on.
struct Counting<'a> {
    rest: &'a [u8],
    line: &'a Cell<usize>,
}

impl Read for Counting<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> std::io::Result<usize> {
        let len = self.rest.read(buffer)?;
        self.line.update(|line| line + buffer[..len].iter().filter(|&&byte| byte == b'\n').count());
        Ok(len)
    }
}

#[derive(Clone, Copy)]
struct Nodes<'a>(&'a Cell<usize>);

impl<'de> DeserializeSeed<'de> for Nodes<'_> {
    type Value = Node;

    fn deserialize<D: Deserializer<'de>>(self, input: D) -> Result<Node, D::Error> {
        input.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Nodes<'_> {
    type Value = Node;

    fn expecting(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str("a JSON value")
    }

    fn visit_unit<E>(self) -> Result<Node, E> {
        Ok(Node::of(Value::Null))
    }

    fn visit_bool<E>(self, value: bool) -> Result<Node, E> {
        Ok(Node::of(value))
    }

    fn visit_u64<E>(self, value: u64) -> Result<Node, E> {
        Ok(Node::of(value))
    }

    fn visit_i64<E>(self, value: i64) -> Result<Node, E> {
        Ok(Node::of(value))
    }

    fn visit_f64<E>(self, value: f64) -> Result<Node, E> {
        Ok(Node::of(value))
    }

    fn visit_str<E>(self, value: &str) -> Result<Node, E> {
        Ok(Node::of(value))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Node, A::Error> {
        std::iter::from_fn(|| items.next_element_seed(self).transpose()).collect::<Result<_, _>>().map(Node::List)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut input: A) -> Result<Node, A::Error> {
        let mut entries = Vec::new();
        while let Some(key) = input.next_key()? {
            entries.push(Entry { key, line: self.0.get(), value: input.next_value_seed(self)? });
        }
        Ok(Node::Mapping(entries))
    }
}
