//! A workbook keeps `007`, `$1.50` and `9:30` as a number and a format. This gives back what was typed.

use calamine::{DataRef, ExcelDateTime};

/// A cell's text, or why it has none.
pub(super) fn shown(cell: &DataRef<'_>, format: &str) -> Result<String, String> {
    let unknown = || format!("has the number format {format:?}, which cannot be read: make the cell text");
    Ok(match cell {
        DataRef::Empty => String::new(),
        DataRef::Int(number) => shown_number(*number as f64, format).ok_or_else(unknown)?,
        DataRef::Float(number) => shown_number(*number, format).ok_or_else(unknown)?,
        DataRef::String(text) | DataRef::DateTimeIso(text) | DataRef::DurationIso(text) => text.replace("\r\n", "\n"),
        DataRef::SharedString(text) => text.replace("\r\n", "\n"),
        DataRef::Bool(value) => value.to_string(),
        DataRef::DateTime(time) => shown_time(time, &format.to_lowercase()),
        DataRef::Error(error) => return Err(format!("holds the error {error}")),
    })
}

/// How Excel shows a date depends on the computer, so dates are ISO's.
fn shown_time(time: &ExcelDateTime, format: &str) -> String {
    let ((year, month, day, hour, minute, second, _), days) = (time.to_ymd_hms_milli(), time.as_f64());
    let hours = u64::from(hour) + if time.is_duration() { days as u64 * 24 } else { 0 };
    let (hours, half) = match format.contains("am/pm") {
        true => ((hours + 11) % 12 + 1, if hours < 12 { " AM" } else { " PM" }),
        false => (hours, ""),
    };
    let width = if format.contains("hh") { 2 } else { 1 };
    let hours = if hours > 0 || format.contains('h') { format!("{hours:0width$}:") } else { String::new() };
    let seconds = if second > 0 || format.contains(":s") { format!(":{second:02}") } else { String::new() };
    let (date, clock) = (format!("{year}-{month:02}-{day:02}"), format!("{hours}{minute:02}{seconds}{half}"));
    match days {
        _ if days < 1.0 || time.is_duration() => clock,
        _ if days.fract() == 0.0 => date,
        _ => format!("{date} {clock}"),
    }
}

/// No digit is dropped. `None` for fractions, exponents and formats that put text among the digits.
fn shown_number(number: f64, format: &str) -> Option<String> {
    let negative = format.split(';').nth(1).filter(|own| number < 0.0 && own.contains(['0', '#']));
    let [before, digits, after] =
        parts(&negative.or(format.split(';').next())?.replace("General", "#").replace('@', "#"))?;
    let sign = if number < 0.0 && negative.is_none() { "-" } else { "" };
    let number = number.abs() * if [&before, &after].iter().any(|text| text.contains('%')) { 100.0 } else { 1.0 };
    // Excel keeps 15 digits; more would show the rounding of its arithmetic.
    let rounded = format!("{number:.14e}").parse::<f64>().ok().filter(|_| number.fract() != 0.0).unwrap_or(number);
    let ((whole, decimals), plain) = (digits.split_once('.').unwrap_or((&digits, "")), rounded.to_string());
    let decimals = plain.split_once('.').map_or(0, |(_, own)| own.len()).max(decimals.matches('0').count());
    let width = whole.matches('0').count() + decimals + usize::from(decimals > 0);
    let mut text = format!("{rounded:0width$.decimals$}");
    for at in (1..text.find('.').unwrap_or(text.len())).rev().skip(2).step_by(3).filter(|_| whole.contains(',')) {
        text.insert(at, ',');
    }
    Some(format!("{sign}{before}{text}{after}").trim().to_owned())
}

/// A format's text before the digits, its pattern for them, and its text after them.
fn parts(format: &str) -> Option<[String; 3]> {
    let (mut parts, mut letters) = ([const { String::new() }; 3], format.chars());
    while let Some(letter) = letters.next() {
        let mut until = |end: char| letters.by_ref().take_while(|&letter| letter != end).collect::<String>();
        let text = match letter {
            '0' | '#' | '?' if !parts[2].is_empty() => return None,
            '0' | '#' | '?' | ',' | '.' if parts[2].is_empty() => {
                parts[1].push(letter);
                continue;
            }
            '"' => until('"'),
            // `[$€-407]` is a currency with its country, and `[Red]` a colour.
            '[' => until(']').strip_prefix('$').and_then(|own| own.split('-').next()).unwrap_or_default().to_owned(),
            '\\' => letters.next()?.to_string(),
            // These two pad with the letter that follows.
            '_' | '*' => letters.next().map(|_| String::new())?,
            _ => letter.to_string(),
        };
        parts[if parts[1].is_empty() { 0 } else { 2 }] += &text;
    }
    // A comma at the end divides by a thousand.
    Some(parts).filter(|parts| !parts[1].ends_with(','))
}
