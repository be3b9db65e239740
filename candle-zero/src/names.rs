//! Tensors' dotted names, and patterns of them.

use std::borrow::Borrow;

/// Whether `pattern`'s parts stand one after another in `name`. The part `*` stands for any one.
pub(crate) fn matches(pattern: &str, name: &str) -> bool {
    let pattern: Vec<&str> = pattern.split('.').collect();
    let name: Vec<&str> = name.split('.').collect();
    name.windows(pattern.len()).any(|parts| pattern.iter().zip(parts).all(|(want, part)| *want == "*" || want == part))
}

pub(crate) fn matches_any(patterns: &[String], name: &str) -> bool {
    patterns.iter().any(|pattern| matches(pattern, name))
}

/// The name up to its first index: `model.layers.3` for `model.layers.3.mlp.up_proj.weight`.
pub(crate) fn indexed_prefix(name: &str) -> Option<&str> {
    let mut end = 0;
    for part in name.split('.') {
        end += part.len();
        if part.parse::<usize>().is_ok() {
            return Some(&name[..end]);
        }
        end += 1;
    }
    None
}

/// The first few of `names`, for a message.
pub(crate) fn sample_of(names: &[impl Borrow<str>]) -> String {
    const SHOWN: usize = 4;
    match names.len().saturating_sub(SHOWN) {
        0 => names.join(", "),
        more => format!("{} and {more} more", names[..SHOWN].join(", ")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn patterns_match_whole_parts() {
        let name = "model.layers.12.mlp.up_proj.weight";
        for pattern in ["mlp", "layers.12", "layers.*.mlp", name] {
            assert!(matches(pattern, name), "{pattern}");
        }
        for pattern in ["layers.1", "proj", "layers.mlp", ""] {
            assert!(!matches(pattern, name), "{pattern}");
        }
    }

    #[test]
    fn units_end_at_the_first_index() {
        assert_eq!(indexed_prefix("encoder.block.10.layer.1.weight"), Some("encoder.block.10"));
        assert_eq!(indexed_prefix("model.fc1.weight"), None);
    }
}
