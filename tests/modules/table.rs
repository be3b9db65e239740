//! The table of `docs/models.md` says what these tests show.

/// `tests/suite/stock.rs` holds these to PyTorch's whole runs.
const THROUGH_THE_COMMAND: [&str; 9] =
    ["gemma2", "gemma3", "llama", "mistral", "phi3", "qwen2", "qwen3", "qwen3_moe", "t5"];

fn table() -> String {
    // These three have no model.
    let is_model = |name: &&&str| {
        !name.starts_with("quantized_") && !["with_tracing", "llama2_c_weights", "persimmon"].contains(name)
    };
    let row = |name: &&str| {
        let cases = || crate::text::CASES.iter().chain(crate::media::cases()).filter(|case| case.module() == *name);
        let is_compared = THROUGH_THE_COMMAND.contains(name) || cases().any(|case| case.record().exists());
        assert!(is_compared || cases().next().is_some(), "{name} has no case");
        (!is_compared, format!("| `{name}` | {} |\n", if is_compared { "matches PyTorch" } else { "trains" }))
    };
    let mut rows: Vec<_> = candle_zero_transformers::MODEL_MODULES.iter().filter(is_model).map(row).collect();
    rows.sort();
    rows.into_iter().map(|(_, row)| row).collect()
}

#[test]
fn the_documented_table_is_what_the_tests_show() {
    const HEADER: &str = "| Module | Status |\n| --- | --- |\n";
    let (path, table) = ("docs/models.md", table());
    let page = std::fs::read_to_string(path).unwrap();
    let (before, documented) = page.split_once(HEADER).unwrap();
    if std::env::var_os("UPDATE_DOCS").is_some() {
        return std::fs::write(path, [before, HEADER, &table].concat()).unwrap();
    }
    assert!(documented == table, "{path} is out of date: run this test with UPDATE_DOCS=1");
}
