//! BERT, GPT-2 and RWKV. `training.rs` and `generation.rs` have them too.

use std::path::Path;
use std::sync::atomic::Ordering::Relaxed;

use candle_core::{Device, Result};
use candle_zero::{Engine, Group, Weights, ZeroConfig};
use candle_zero_layers::Workload;
use candle_zero_models::{ModelSpec, Sample, Task};
use candle_zero_train::train_step;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::heap::{LIVE, PEAK, alone};
use crate::offload;
use crate::reference::{check, check_model, layout};
use crate::support::*;
use crate::training::{Data, assert_row_by_row, eval_loss, rows_of, start};

pub const CASES: [&str; 4] = ["bert_pretraining", "bert_classify", "gpt2", "rwkv"];
const TRANSFORMERS: [&str; 3] = ["bert_pretraining", "bert_classify", "gpt2"];

pub fn config_with(name: &str, changes: Value) -> Value {
    let mut config = read_json(case(name).join("config.json"));
    config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    config
}

pub fn save(weights: &Tensors, model: &TempDir) {
    candle_core::safetensors::save(weights, model.path().join("model.safetensors")).unwrap();
}

#[test]
fn each_follows_pytorch_at_every_stage_and_with_offload_and_recompute() {
    let disk = offload::disk();
    for name in CASES {
        let model = case_with_config(name, &read_json(case(name).join("config.v5.json")));
        check_model(name, model.path(), &layout(3, 1, false, false));
        for (stage, ranks) in [(0, 2), (1, 3), (2, 4), (3, 3)] {
            check(name, &layout(stage, ranks, stage % 2 == 0, stage > 1));
        }
        let offloaded = offload::flags("nvme", "nvme", &disk);
        check(name, &format!("{} {offloaded} --offload-activations nvme", layout(3, 2, true, true)));
    }
}

#[test]
fn bert_and_gpt2_partition_and_tile_their_activations() {
    for name in TRANSFORMERS {
        check(name, &format!("{} --partition-activations", layout(3, 2, false, false)));
        // With a row a micro-batch, some ranks hold no masked word.
        let rows = "--stage 1 --ranks 3 --per-device-train-batch-size 1 --gradient-accumulation-steps 4";
        check(name, &format!("{rows} --partition-activations --tile-tokens 5 --keep-attention"));
    }
}

/// Some segments have no label, and the ranks need different numbers of them.
#[test]
fn rwkv_follows_pytorch_in_segments() {
    let layouts = [(layout(3, 1, false, false), 50), (layout(3, 3, true, true), 7), (layout(1, 2, false, false), 1)];
    for (layout, tokens) in layouts {
        check("rwkv", &format!("{layout} --tile-tokens {tokens}"));
    }
    let (data, flags) = (case("rwkv").join("train.jsonl"), "--per-device-train-batch-size 48");
    let expected = first_gradients(&case("rwkv"), &data, flags).0;
    assert_close(eval_loss(&case("rwkv"), &data, "--ranks 3 --tile-tokens 9"), expected, 1e-6, "evaluation");
}

/// No sample sees its neighbour, or takes a position or a state from it.
#[test]
fn packed_samples_count_as_they_do_alone() {
    let packed = "--per-device-train-batch-size 1 --packing --max-length 41";
    let rows = |name| rows_of(name).into_iter().filter(|row| row["input_ids"].as_array().unwrap().len() < 14);
    for name in ["gpt2", "rwkv"] {
        let rows: Vec<Value> = rows(name).take(3).collect();
        assert_row_by_row(name, &rows, &[packed, &format!("{packed} --tile-tokens 8")]);
    }
    for name in ["bert_pretraining", "bert_classify"] {
        let data = Data::new(&rows(name).take(3).collect::<Vec<_>>());
        let apart = "--per-device-train-batch-size 1 --gradient-accumulation-steps 3";
        let [actual, expected] = [packed, apart].map(|flags| first_gradients(&case(name), &data.path(), flags));
        assert_close(actual.0, expected.0, 1e-5, name);
        assert_gradients(&actual.1, &expected.1, name);
    }
}

/// The sentence's class adds nothing to the gradient of the head for masked words.
#[test]
fn masked_words_alone_give_their_head_the_gradient_of_pre_training() {
    let name = "bert_pretraining";
    let model = case_with_config(name, &config_with(name, json!({ "architectures": ["BertForMaskedLM"] })));
    let (_, mut actual) = first_gradients(model.path(), &case(name).join("train.jsonl"), &layout(3, 2, true, false));
    // The heads that it does not read are carried over as they were.
    for unread in ["bert.pooler.dense.weight", "cls.seq_relationship.weight"] {
        assert_eq!(norm(&actual[unread]), 0.0);
    }
    let mut expected = read_tensors(case(name).join("grads.safetensors"));
    for tensors in [&mut actual, &mut expected] {
        tensors.retain(|tensor, _| tensor.starts_with("cls.predictions"));
    }
    assert_gradients(&actual, &expected, name);
}

#[test]
fn accuracy_is_the_share_of_rows_that_transformers_gets_right() {
    let (name, likeliest) = ("bert_classify", read_json("tests/fixtures/classes.json"));
    let mut rows = rows_of(name)[..23].to_vec();
    for (index, row) in rows.iter_mut().enumerate() {
        row["label"] = json!((likeliest[index].as_u64().unwrap() + u64::from(index % 4 == 0)) % 3);
    }
    let data = Data::new(&rows);
    for layout in ["--ranks 1", "--ranks 4 --per-device-train-batch-size 5", "--ranks 3 --partition-activations"] {
        let flags =
            format!("{layout} --max-steps 1 --learning-rate 0 --dropout 0.5 --eval-data {}", data.path().display());
        assert_eq!(Trained::new(&case(name), &data.path(), &flags).series("eval_accuracy"), [17.0 / 23.0], "{layout}");
    }
}

#[test]
fn the_hubs_older_tensor_names_are_read_and_kept() {
    let renames: [(_, &[_]); 2] = [
        ("bert_pretraining", &[("LayerNorm.weight", "LayerNorm.gamma"), ("LayerNorm.bias", "LayerNorm.beta")]),
        ("gpt2", &[("transformer.", "")]),
    ];
    for (name, changes) in renames {
        let renamed = |tensors: Tensors| -> Tensors {
            let rename = |name| changes.iter().fold(name, |name: String, (new, old)| name.replace(new, old));
            tensors.into_iter().map(|(name, tensor)| (rename(name), tensor)).collect()
        };
        let model = case_with_config(name, &config_with(name, json!({})));
        save(&renamed(start(name)), &model);
        let (_, gradients) =
            first_gradients(model.path(), &case(name).join("train.jsonl"), &layout(3, 2, false, false));
        assert_gradients(&gradients, &renamed(read_tensors(case(name).join("grads.safetensors"))), name);
    }
}

/// Scores that are scaled otherwise are those of queries that are.
#[test]
fn gpt2s_switches_for_the_scale_of_attention_act() {
    let (data, flags) = (case("gpt2").join("train.jsonl"), layout(3, 1, false, false));
    let switches = json!({ "scale_attn_weights": false, "scale_attn_by_inverse_layer_idx": true });
    let (model, mut weights) = (case_with_config("gpt2", &config_with("gpt2", switches)), start("gpt2"));
    for (layer, part) in [(0, "weight"), (0, "bias"), (1, "weight"), (1, "bias")] {
        let factors = (0..105).map(|column| if column < 35 { (layer + 1) as f32 / 7f32.sqrt() } else { 1.0 });
        let tensor = weights.get_mut(&format!("transformer.h.{layer}.attn.c_attn.{part}")).unwrap();
        *tensor = tensor.broadcast_mul(&candle_core::Tensor::from_iter(factors, &Device::Cpu).unwrap()).unwrap();
    }
    save(&weights, &model);
    let expected = read_json(case("gpt2").join("expected.json"))["losses"][0].as_f64().unwrap();
    assert_close(first_gradients(model.path(), &data, &flags).0, expected, 1e-5, "the loss");
}

#[test]
fn random_weights_are_the_same_on_any_layout_and_gpt2s_have_its_spreads() {
    for name in CASES {
        let train = |layout: String| {
            let flags = format!("--from-scratch --max-steps 2 --learning-rate 0 {layout}");
            Trained::new(&case(name), &case(name).join("train.jsonl"), &flags)
        };
        let (alone, sharded) = (train(layout(0, 1, false, false)), train(layout(3, 3, true, true)));
        sharded.assert_series(&alone.series("loss"), &alone.series("grad_norm"), name);
        assert_same_names(&alone.weights(), &start(name), name);
        for (tensor, values) in alone.weights().iter().filter(|(_, values)| name == "gpt2" && values.rank() == 2) {
            let expected = if tensor.contains("c_proj") { 0.01 } else { 0.02 };
            assert_close(norm(values) / (values.elem_count() as f64).sqrt(), expected, 0.1, tensor);
        }
    }
}

#[track_caller]
fn assert_refused(model: &Path, data: &Path, flags: &str, words: &str) {
    let exit = run(&mut train_command(model, data, TempDir::new().unwrap().path(), flags));
    assert!(exit.code == Some(2) && exit.stderr.contains(words), "{flags}: {}", exit.stderr);
}

#[test]
fn what_cannot_be_honoured_is_refused_before_training() {
    for (name, key, value) in [
        ("bert_classify", "position_embedding_type", json!("relative_key")),
        ("bert_classify", "is_decoder", json!(true)),
        ("bert_classify", "problem_type", json!("multi_label_classification")),
        ("bert_classify", "architectures", json!(["BertForQuestionAnswering"])),
        ("bert_pretraining", "tie_word_embeddings", json!(false)),
        ("gpt2", "pruned_heads", json!({ "0": [1] })),
        ("gpt2", "n_head", json!(4)),
    ] {
        let model = case_with_config(name, &config_with(name, json!({ key: value })));
        assert_refused(model.path(), &case(name).join("train.jsonl"), "", &format!("key {key} is"));
    }
    for (name, flags, words) in [
        ("rwkv", "--ranks 2 --partition-activations", "needs the state"),
        ("rwkv", "--dropout 0.1", "no dropout"),
        ("gpt2", "--task classification", "BERT"),
        ("bert_classify", "--labels a,b,A", "twice"),
        ("bert_pretraining", "--task masked-words --labels a,b", "--labels"),
    ] {
        assert_refused(&case(name), &case(name).join("train.jsonl"), flags, words);
    }
}

#[test]
fn a_pretrained_bert_gets_a_classifier_for_the_datas_classes() {
    let mut rows = rows_of("bert_classify");
    rows.iter_mut()
        .for_each(|row| row["label"] = json!(["no", "yes", "maybe"][row["label"].as_u64().unwrap() as usize]));
    let (base, data) = (case("bert_pretraining"), Data::new(&rows));
    for (flags, names) in
        [("--task classification", ["maybe", "no", "yes"]), ("--labels no,yes,maybe", ["no", "yes", "maybe"])]
    {
        let flags = format!("{flags} --max-steps 1 --learning-rate 0 --ranks 2 --eval-data {}", data.path().display());
        let trained = Trained::new(&base, &data.path(), &flags);
        let config = read_json(trained.folder.path().join("config.json"));
        assert_eq!(config["architectures"], json!(["BertForSequenceClassification"]));
        assert_eq!(config["id2label"], json!({ "0": names[0], "1": names[1], "2": names[2] }));
        let mut with_the_old_heads = start("bert_classify");
        with_the_old_heads.extend(start("bert_pretraining"));
        assert_same_names(&trained.weights(), &with_the_old_heads, &flags);
        let pooler = "bert.pooler.dense.weight";
        assert_eq!(distance(&trained.weights()[pooler], &start("bert_pretraining")[pooler]), 0.0);
        assert_close(eval_loss(trained.folder.path(), &data.path(), ""), trained.series("eval_loss")[0], 1e-6, &flags);
    }
}

#[test]
fn an_answer_ends_with_the_positions_and_bert_gives_none() -> Result<()> {
    let spec = |name| ModelSpec::new(&config_with(name, json!({})), &Default::default());
    let mut engine = Engine::new(ZeroConfig::inference(), Group::single(&Device::Cpu))?;
    let model = engine.load(&Weights::random(), |vb| spec("gpt2")?.build(vb))?;
    assert_eq!(model.generate(&engine, &[7; 39], 100, &[])?.len(), 3);
    assert!(model.generate(&engine, &[7; 42], 1, &[]).unwrap_err().to_string().contains("41 positions"));
    assert!(spec("bert_classify")?.longest_answer(&[7]).unwrap_err().to_string().contains("does not write"));
    Ok(())
}

/// A step's gradient norm, the bytes that it allocates at most, and those that were planned for its activations.
pub fn one_step(config: Value, rows: usize, length: usize, tile_tokens: Option<usize>) -> Result<[f64; 3]> {
    let (spec, mut zero) = (ModelSpec::new(&config, &Default::default())?, ZeroConfig::stage3());
    zero.tile_tokens = tile_tokens;
    let input_tokens = (rows * length) as u64;
    let workload = Workload { rows: rows as u64, input_tokens, target_tokens: 0, zero: &zero, on_gpu: false };
    let activations = spec.outline(&zero, &Weights::random())?.activations(workload);
    let planned = activations.map(|bytes| bytes.kept + bytes.head.max(bytes.layer)).unwrap();
    let mut engine = Engine::new(zero, Group::single(&Device::Cpu))?;
    let model = engine.load(&Weights::random(), |vb| spec.build(vb))?;
    let ids: Vec<u32> = (0..length as u32).map(|at| at * at % 127).collect();
    let every = if spec.task() == Task::Causal { 1 } else { 7 };
    let labels = (0..).zip(&ids).map(|(at, &id)| (at % every == 0).then_some(id)).collect();
    let sample = Sample::new(ids, labels).with_class(spec.task().classes().map(|_| 1));
    let before = LIVE.load(Relaxed);
    PEAK.store(before, Relaxed);
    let step = train_step(&mut engine, &model, &vec![(); rows], rows, |()| [(sample.clone(), 0)])?;
    Ok([step.grad_norm.unwrap(), (PEAK.load(Relaxed) - before) as f64, planned as f64])
}

/// On a thread with the default stack of 2 MiB.
#[test]
fn rwkvs_memory_does_not_follow_the_length() {
    alone(|| {
        let step = |length, tile| in_time(move || one_step(config_with("rwkv", json!({})), 1, length, tile)).unwrap();
        let ([_, short, _], [norm, long, _]) = (step(2048, None), step(8192, None));
        let [whole_norm, whole, _] = step(8192, Some(8192));
        assert!(long < 1.1 * short && long < whole / 4.0, "{short}, {long} and in one piece {whole} bytes");
        assert_close(norm, whole_norm, 1e-5, "the gradient's norm");
    });
}

#[test]
fn the_plan_knows_each_familys_activations() {
    alone(|| {
        for name in ["bert_pretraining", "gpt2", "rwkv"] {
            let config = config_with(name, json!({ "num_hidden_layers": 6, "intermediate_size": 140 }));
            let [_, taken, planned] = one_step(config, 50, 40, Some(2000)).unwrap();
            assert_close(planned, taken, 0.1, name);
        }
    });
}

#[cfg(feature = "cuda")]
pub mod gpu {
    use super::*;

    #[test]
    fn each_follows_pytorch_in_f32() {
        for name in CASES {
            let cut = if name == "rwkv" { "--tile-tokens 7" } else { "--partition-activations" };
            let offloaded = format!("{} --offload-optimizer cpu --offload-param cpu", layout(3, 1, true, true));
            for layout in [layout(3, 1, false, false), offloaded, format!("{} {cut}", layout(2, 2, false, false))] {
                check(name, &format!("--device cuda --dtype f32 {layout}"));
            }
        }
    }

    pub fn check_first_step(name: &str, dtype: &str) {
        let flags = format!("--device cuda --dtype {dtype} --no-shuffle --max-steps 1 {}", layout(3, 1, false, false));
        let trained = Trained::new(&case(name), &case(name).join("train.jsonl"), &flags);
        let expected = read_json(case(name).join("expected.json"));
        for (field, key, tolerance) in [("loss", "losses", 1e-2), ("grad_norm", "grad_norms", 5e-2)] {
            assert_close(trained.series(field)[0], expected[key][0].as_f64().unwrap(), tolerance, name);
        }
    }

    #[test]
    fn bf16_and_f16_stay_near_the_first_loss_and_norm() {
        for (name, dtype) in CASES.into_iter().flat_map(|name| [(name, "bf16"), (name, "f16")]) {
            check_first_step(name, dtype);
        }
    }
}
