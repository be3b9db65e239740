//! Generation with a KV cache, against transformers' greedy answers.

use candle_core::Result;
use candle_zero::{Engine, Group, Weights, ZeroConfig};
use candle_zero_models::{ModelFolder, ModelOptions};

use crate::support::*;

/// Each rank gets its own prompt and length, so one has to keep running for the other.
pub fn check(
    name: &'static str,
    on_ranks: impl FnOnce(&(dyn Fn(Group) -> Result<()> + Sync)) -> Result<()> + Send + 'static,
) {
    let generate = move |group: Group| {
        let expected = &read_json("tests/fixtures/greedy.json")[name][group.rank()];
        let ids = |key: &str| serde_json::from_value::<Vec<u32>>(expected[key].clone()).unwrap();
        let folder = ModelFolder::open(case(name).to_str().unwrap(), true)?;
        let spec = folder.spec(&ModelOptions::default())?;
        let mut engine = Engine::new(ZeroConfig::inference(), group)?;
        let model = engine.load(&Weights::open(&folder.weight_files()?)?, |vb| spec.build(vb))?;
        let (prompt, answer) = (ids("prompt"), ids("answer"));
        assert_eq!(model.generate(&engine, &prompt, answer.len(), &[])?, answer, "{name}");
        let stop = answer[answer.len() / 2];
        let before_stop: Vec<u32> = answer.iter().copied().take_while(|&token| token != stop).collect();
        assert_eq!(model.generate(&engine, &prompt, 99, &[stop])?, before_stop, "{name}");
        Ok(())
    };
    in_time(move || on_ranks(&generate)).unwrap();
}

pub const CASES: [&str; 6] = ["llama", "llama_tied", "mistral", "qwen3", "t5", "t5_gated"];

#[test]
fn sharded_ranks_give_transformers_answers() {
    for name in CASES {
        check(name, |generate| Group::threads(2, generate).map(drop));
    }
}
