//! Whether a completion ends on an expected answer. A reward that pays for a wrong one is learned, so in doubt it does not.

use std::sync::LazyLock;

use regex::Regex;

/// What is in the last `\boxed{…}` or `<answer>…</answer>`, or else follows `####` on the last line.
fn marked(text: &str) -> Option<&str> {
    let boxed = text.rsplit_once("\\boxed{").and_then(|(_, rest)| {
        let mut depth = 1;
        let closes = |letter| {
            depth += i32::from(letter == '{') - i32::from(letter == '}');
            depth == 0
        };
        rest.find(closes).map(|end| &rest[..end])
    });
    let tagged = text.rsplit_once("<answer>").and_then(|(_, rest)| rest.split("</answer>").next());
    boxed.or(tagged).or_else(|| Some(text.trim_end().lines().next_back()?.rsplit_once("####")?.1))
}

/// Without what only dresses a number: units in `\text`, currency, and LaTeX's delimiters and spaces.
fn undressed(text: &str) -> String {
    static DRESS: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"\\text\{[^0-9}]*\}|\\?[$€£%]|\\[()\[\]!, ]").expect("a test uses it"));
    DRESS.replace_all(&text.replace("{,}", ",").replace('−', "-"), "").into_owned()
}

/// One spelling for each value, with all of its digits. `None` unless the whole word is a decimal number.
fn decimal(word: &str) -> Option<String> {
    static NUMBER: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r"^(?:\pL+:)?\+?(-?)([0-9]+(?:,[0-9]{3})*|)(?:\.([0-9]+))?$").expect("a test uses it")
    });
    let word = word
        .trim_start_matches(['(', '*', '"', '`'])
        .trim_end_matches(['.', ',', ';', ':', '!', '?', ')', '*', '"', '`']);
    let parts = NUMBER.captures(word).filter(|_| has_digit(word))?;
    let (whole, fraction) = (parts[2].replace(',', ""), parts.get(3).map_or("", |own| own.as_str()));
    let digits = format!("{}.{}", whole.trim_start_matches('0'), fraction.trim_end_matches('0'));
    Some(if digits == "." { digits } else { parts[1].to_owned() + &digits })
}

fn has_digit(word: &str) -> bool {
    word.contains(|letter: char| letter.is_ascii_digit())
}

/// A number is compared with the only one in a marked answer, or with the last one in a text without a mark. Other
/// answers are compared whole, in any letter case.
pub(super) fn is_right(completion: &str, expected: &str) -> bool {
    let (own, expected) = (marked(completion), marked(expected).unwrap_or(expected));
    let given = own.unwrap_or(completion);
    let Some(number) = decimal(undressed(expected).trim()) else {
        let plain = |text: &str| text.trim().trim_end_matches('.').to_lowercase();
        return plain(given) == plain(expected);
    };
    let given = undressed(given);
    let result = own.and(given.rsplit('=').next()).unwrap_or(&given);
    let words = result.split(|letter: char| letter.is_whitespace() || letter == '=');
    let figures = Vec::from_iter(words.filter(|word| has_digit(word)));
    let is_alone = own.is_none() || (figures.len() == 1 && !result.contains('\\'));
    is_alone && figures.last().and_then(|last| decimal(last)) == Some(number)
}

#[cfg(test)]
mod tests {
    use super::is_right;

    #[test]
    fn the_final_answer_counts_however_it_is_marked() {
        for (completion, expected) in [
            ("3 + 4 = 7.", "7"),
            ("3+4=7!", "7"),
            ("Answer:7", "7"),
            ("It is **7**", "7.0"),
            ("so $1,250.00", "He pays 5*250\n#### 1250"),
            ("#### -3", "-3"),
            ("−3", "-3"),
            ("0.5", ".5"),
            (r"\boxed{1{,}000}", "1000"),
            (r"\boxed{3 + 4 = 7 \text{ apples}}", "7"),
            ("#### Step 1\nso \\boxed{7} for all 3", "7"),
            ("#### Step 1\nso 7", "7"),
            (r"\boxed{\frac{1}{2}} of 8", r"\frac{1}{2}"),
            ("<think>4</think><answer> Paris </answer> 5", "paris"),
        ] {
            assert!(is_right(completion, expected), "{completion}");
        }
    }

    #[test]
    fn a_part_of_another_value_earns_nothing() {
        for (expected, completions) in [
            ("2", &[r"\boxed{\frac{1}{2}}", r"\boxed{\sqrt{2}}", r"\boxed{2\pi}", r"\boxed{2 \pi}", "#### 1 or 2"][..]),
            ("3", &[r"\boxed{10^{3}}", "1e3", "10-3", "2/3", "−3", "-$3", ".3", "It is 3, not 8"]),
            ("0", &[r"\boxed{1{,}000}", "", "."]),
            ("12345678901234567890", &["12345678901234567891"]),
            ("Paris", &["Paris or Rome"]),
        ] {
            assert_eq!(completions.iter().find(|own| is_right(own, expected)), None);
        }
    }
}
