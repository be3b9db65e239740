//! Lists as Python and NumPy print them, which is how pandas writes them into a table's cell.

use std::str::Chars;

use serde_json::Value;

/// The same value in JSON's spelling, if `text` is one.
pub(super) fn as_json(text: &str) -> Option<String> {
    let (mut json, mut rest) = (String::with_capacity(text.len()), text.trim_start());
    // For each open parenthesis: whether it is a tuple's, and not that of `array(...)`.
    let mut tuples = Vec::new();
    while let Some(first) = rest.chars().next() {
        let word_end = rest.find(|c: char| !c.is_ascii_alphanumeric() && !"+-._".contains(c)).unwrap_or(rest.len());
        let (word, mut after) = rest.split_at(word_end.max(first.len_utf8()));
        // NumPy leaves out the commas between items.
        if !")]},:".contains(first) && json.ends_with(|last| !"[{,:".contains(last)) {
            json.push(',');
        }
        match word {
            "'" | "\"" => {
                let mut letters = after.chars();
                json += &Value::from(string(&mut letters, first)?).to_string();
                after = letters.as_str();
            }
            "array" => {
                after = after.strip_prefix('(')?;
                tuples.push(false);
            }
            "dtype" => {
                json.pop();
                after = &after[after.find(')')?..];
            }
            "(" => {
                tuples.push(true);
                json.push('[');
            }
            ")" => json += if tuples.pop()? { "]" } else { "" },
            "True" | "False" => json += &word.to_lowercase(),
            "None" | "nan" => json += "null",
            _ => json += word,
        }
        rest = after.trim_start();
    }
    Some(json)
}

/// The string whose opening `quote` has been read.
fn string(letters: &mut Chars<'_>, quote: char) -> Option<String> {
    let mut text = String::new();
    loop {
        let letter = match letters.next()? {
            letter if letter == quote => return Some(text),
            '\\' => match letters.next()? {
                'n' => '\n',
                'r' => '\r',
                't' => '\t',
                same @ ('\\' | '\'' | '"') => same,
                'x' => code_point(letters, 2)?,
                'u' => code_point(letters, 4)?,
                'U' => code_point(letters, 8)?,
                _ => return None,
            },
            letter => letter,
        };
        text.push(letter);
    }
}

fn code_point(letters: &mut Chars<'_>, digits: usize) -> Option<char> {
    char::from_u32(u32::from_str_radix(&letters.take(digits).collect::<String>(), 16).ok()?)
}
