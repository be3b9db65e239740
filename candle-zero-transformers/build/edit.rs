//! Changes to a source file that find their place by item name, and fail if it is not there.

use std::ops::Range;

use syn::spanned::Spanned;
use syn::{ImplItem, Item, Type, Visibility};

use crate::Result;

/// An *item* is a struct, an enum or a function (`Model`), a method (`Model::forward`), or the whole file (the empty
/// name). Code is matched without regard to white space, and but for [`replace_each`] must occur once in its item.
pub struct Edit {
    item: String,
    change: Change,
}

enum Change {
    Replace {
        old: String,
        new: String,
        may_repeat: bool,
    },
    /// Goes after the item's opening brace.
    Prepend(String),
    Body(String),
}

/// Replaces a piece of the item. In `new`, `$0` stands for that piece.
pub fn replace(item: &str, old: &str, new: &str) -> Edit {
    let change = Change::Replace { old: old.to_owned(), new: new.to_owned(), may_repeat: false };
    Edit { item: item.to_owned(), change }
}

/// [`replace`] for a piece that occurs once or more.
pub fn replace_each(item: &str, old: &str, new: &str) -> Edit {
    let change = Change::Replace { old: old.to_owned(), new: new.to_owned(), may_repeat: true };
    Edit { item: item.to_owned(), change }
}

/// Adds fields to a struct, or statements to the start of a function.
pub fn prepend(item: &str, code: &str) -> Edit {
    Edit { item: item.to_owned(), change: Change::Prepend(code.to_owned()) }
}

/// Replaces a function's body.
pub fn body(item: &str, code: &str) -> Edit {
    Edit { item: item.to_owned(), change: Change::Body(code.to_owned()) }
}

type Splice = (Range<usize>, String);

/// The edited source. Its private structs, fields, functions and methods are also opened to the crate, whose own
/// modules add the methods for training.
pub fn apply(source: &str, edits: &[Edit]) -> Result<String> {
    let file = syn::parse_file(source)?;
    let mut splices = opened(&file.items);
    for Edit { item, change } in edits {
        let (whole, braces) = match &places(&file.items, item)[..] {
            _ if item.is_empty() => (0..source.len(), 0..0),
            [place] => place.clone(),
            places => return Err(format!("{} items are named `{item}`", places.len()).into()),
        };
        match change {
            Change::Replace { old, new, may_repeat } => {
                let places = occurrences(source, whole, old);
                if places.is_empty() || (places.len() > 1 && !may_repeat) {
                    return Err(format!("`{old}` occurs {} times in `{item}`", places.len()).into());
                }
                splices.extend(places.into_iter().map(|place| match new.strip_prefix("$0") {
                    // Several edits may add to the same piece.
                    Some(added) => (place.end..place.end, added.to_owned()),
                    None => (place, new.replace("$0", old)),
                }));
            }
            Change::Prepend(code) => splices.push((braces.start + 1..braces.start + 1, code.clone())),
            Change::Body(code) => splices.push((braces, format!("{{ {code} }}"))),
        }
    }
    splices.sort_by_key(|(range, _)| (range.start, range.end));
    let (mut edited, mut done) = (String::new(), 0);
    for (range, code) in splices {
        edited += source.get(done..range.start).ok_or_else(|| format!("the edit `{code}` overlaps another"))?;
        edited += &code;
        done = range.end;
    }
    Ok(edited + &source[done..])
}

/// The bytes of each item with this name, and of its braces.
fn places(items: &[Item], name: &str) -> Vec<(Range<usize>, Range<usize>)> {
    let mut places = Vec::new();
    let mut note = |whole: &dyn Spanned, braces: &dyn Spanned| {
        places.push((whole.span().byte_range(), braces.span().byte_range()));
    };
    for item in items {
        match item {
            Item::Struct(it) if it.ident == name => note(it, &it.fields),
            Item::Enum(it) if it.ident == name => note(it, &it.brace_token.span.join()),
            Item::Fn(it) if it.sig.ident == name => note(it, &it.block),
            Item::Impl(block) => {
                let Type::Path(owner) = &*block.self_ty else { continue };
                let Some(owner) = owner.path.get_ident() else { continue };
                for item in &block.items {
                    match item {
                        ImplItem::Fn(it) if format!("{owner}::{}", it.sig.ident) == name => note(it, &it.block),
                        _ => {}
                    }
                }
            }
            _ => {}
        }
    }
    places
}

fn occurrences(source: &str, within: Range<usize>, code: &str) -> Vec<Range<usize>> {
    let is_ink = |byte: &u8| !byte.is_ascii_whitespace();
    let wanted: Vec<u8> = code.bytes().filter(is_ink).collect();
    let ink: Vec<(usize, u8)> = within.map(|at| (at, source.as_bytes()[at])).filter(|(_, byte)| is_ink(byte)).collect();
    let matches = ink.windows(wanted.len()).filter(|window| window.iter().map(|(_, byte)| byte).eq(&wanted));
    matches.map(|window| window[0].0..window[wanted.len() - 1].0 + 1).collect()
}

fn opened(items: &[Item]) -> Vec<Splice> {
    let mut splices = Vec::new();
    let mut open = |visibility: &Visibility, before: &dyn Spanned| {
        if let Visibility::Inherited = visibility {
            let at = before.span().byte_range().start;
            splices.push((at..at, "pub(crate) ".to_owned()));
        }
    };
    for item in items {
        match item {
            Item::Struct(it) => {
                open(&it.vis, &it.struct_token);
                it.fields.iter().filter(|field| field.ident.is_some()).for_each(|field| open(&field.vis, &field.ident));
            }
            Item::Enum(it) => open(&it.vis, &it.enum_token),
            Item::Fn(it) => open(&it.vis, &it.sig),
            Item::Impl(block) if block.trait_.is_none() => {
                for item in &block.items {
                    if let ImplItem::Fn(it) = item {
                        open(&it.vis, &it.sig);
                    }
                }
            }
            _ => {}
        }
    }
    splices
}
