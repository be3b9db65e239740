//! Tokenises text of any length in bounded memory. The tokenizer itself takes over a hundred bytes for each that it reads.
//!
//! Windows overlap, and are joined in the middle of the overlap, where neither has an edge. If they disagree there,
//! the first is made longer, so the tokens are always those of the whole text.

use std::ops::Range;

use super::RowResult;

const WINDOW_BYTES: usize = 64 << 10;
const OVERLAP_BYTES: usize = 4 << 10;

#[derive(PartialEq)]
pub(super) struct Token {
    pub id: u32,
    pub bytes: Range<usize>,
}

/// Hands the tokens of `text` to `take`, without any that the tokenizer would add, until that returns false.
pub(super) fn for_each_token(
    tokenizer: &tokenizers::Tokenizer,
    text: &str,
    mut take: impl FnMut(&Token) -> bool,
) -> RowResult<()> {
    let encode = |start: usize, len: usize| {
        let window = start..text.ceil_char_boundary(start + len);
        let encoding =
            tokenizer.encode(&text[window.clone()], false).map_err(|error| format!("the tokenizer fails: {error}"))?;
        let token = |(&id, &(from, to)): (&u32, &(usize, usize))| Token { id, bytes: start + from..start + to };
        RowResult::Ok((window, encoding.get_ids().iter().zip(encoding.get_offsets()).map(token).collect::<Vec<_>>()))
    };
    let ((mut window, mut tokens), mut taken) = (encode(0, WINDOW_BYTES)?, 0);
    while window.end < text.len() {
        let first_from =
            |tokens: &[Token], back: usize| tokens.partition_point(|token| token.bytes.start < window.end - back);
        let middle =
            |tokens: &[Token]| first_from(tokens, OVERLAP_BYTES * 3 / 4)..first_from(tokens, OVERLAP_BYTES / 4);
        let start = tokens.get(first_from(&tokens, OVERLAP_BYTES)).map_or(window.end, |token| token.bytes.start);
        let (next_window, next) = encode(text.floor_char_boundary(start), WINDOW_BYTES)?;
        let (ours, theirs) = (middle(&tokens), middle(&next));
        if ours.is_empty() || tokens[ours.clone()] != next[theirs.clone()] {
            (window, tokens) = encode(window.start, 2 * window.len())?;
        } else if tokens[taken..ours.start].iter().all(&mut take) {
            (window, tokens, taken) = (next_window, next, theirs.start);
        } else {
            return Ok(());
        }
    }
    _ = tokens[taken..].iter().all(take);
    Ok(())
}
