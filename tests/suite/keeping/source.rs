//! The output holds all that the source held, and is made of the very source that was trained on.

use candle_core::{DType, Device, Tensor};
use candle_zero::{Engine, Group, Weights, ZeroConfig};
use candle_zero_train::{TrainConfig, Trainer};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};

use super::*;

type Raw = BTreeMap<String, (Dtype, Vec<usize>, Vec<u8>)>;

fn raw(folder: &Path) -> Raw {
    let bytes = fs::read(folder.join(WEIGHTS)).unwrap();
    let tensors = SafeTensors::deserialize(&bytes).unwrap().tensors().into_iter();
    tensors.map(|(name, view)| (name, (view.dtype(), view.shape().to_vec(), view.data().to_vec()))).collect()
}

/// A tied model with its head's second name, and the tensors that it must carry over. One is a copy of a norm by chance.
fn with_unread_tensors() -> (TempDir, Raw) {
    let model = own_copy("llama_tied");
    let mut all = raw(model.path());
    let unread = Raw::from([
        ("v_head.weight".to_owned(), (Dtype::F32, vec![1, 2], [1e9f32, f32::NAN].map(f32::to_le_bytes).concat())),
        ("v_head.norm.weight".to_owned(), all["model.norm.weight"].clone()),
        ("mask".to_owned(), (Dtype::BOOL, vec![3], vec![1, 0, 1])),
        ("count".to_owned(), (Dtype::U64, vec![], u64::MAX.to_le_bytes().to_vec())),
    ]);
    all.insert("lm_head.weight".to_owned(), all["model.embed_tokens.weight"].clone());
    let views = all.iter().chain(&unread);
    let views =
        views.map(|(name, (dtype, shape, bytes))| (name, TensorView::new(*dtype, shape.clone(), bytes).unwrap()));
    safetensors::serialize_to_file(views, None, &model.path().join(WEIGHTS)).unwrap();
    (model, unread)
}

#[track_caller]
fn assert_carries(folder: &Path, unread: &Raw) {
    let (mut saved, read) = (raw(folder), raw(&case("llama_tied")));
    saved.retain(|name, _| !read.contains_key(name));
    assert_eq!(&saved, unread);
}

#[test]
fn unread_tensors_are_carried_over_by_runs_exports_and_merges() {
    let (model, unread) = with_unread_tensors();
    let new = |flags| Output { model: model.path().to_owned(), ..Output::new("llama_tied", flags) };
    let output = new("--ranks 2 --save-dtype f16 --save-steps 1 --resume");
    for steps in [1, 2] {
        output.train(&format!("--max-steps {steps}")).success();
        assert_carries(output.folder.path(), &unread);
    }
    let adapter = new("--lora-r 2 --max-steps 1").finish("");
    assert!(adapter.weights().keys().all(|name| name.contains(".lora_")));
    assert_carries(export(adapter.folder.path(), &["--merge-adapter"]).1.path(), &unread);
    drop(model);
    assert_carries(export(&output.join("checkpoint-2"), &[]).1.path(), &unread);
}

#[test]
fn the_source_may_go_while_the_run_lasts() {
    let ((model, unread), output) = (with_unread_tensors(), TempDir::new().unwrap());
    write(&model.path().join("merges.txt"), "x y\n");
    let data = case("llama_tied").join("train.jsonl");
    let mut config = TrainConfig::new(model.path().to_str().unwrap(), data, output.path());
    config.max_steps = Some(2);
    let trainer = Trainer::new(config).unwrap();
    trainer.run(Group::single(&Device::Cpu), |_| _ = fs::remove_dir_all(model.path())).unwrap();
    assert_carries(output.path(), &unread);
    assert_eq!(fs::read(output.path().join("merges.txt")).unwrap(), b"x y\n");
}

#[test]
fn an_engine_saves_what_its_model_does_not_read() -> candle_core::Result<()> {
    let (folder, ones) = (TempDir::new()?, |len: usize| Tensor::ones(len, DType::F32, &Device::Cpu));
    let source = Tensors::from([("read".to_owned(), ones(3)?), ("unread".to_owned(), ones(5)?.to_dtype(DType::I64)?)]);
    Group::threads(2, |group| {
        let mut zero = Engine::new(ZeroConfig::stage3(), group)?;
        zero.load(&Weights::from_tensors(source.clone()), |vb| vb.get(3, "read"))?;
        assert!(zero.save(&folder.path().join("absent"), DType::F32).is_err());
        zero.save(folder.path(), DType::F32)
    })?;
    assert_identical(&read_tensors(folder.path().join(WEIGHTS)), &source, "saved");
    Ok(())
}

#[test]
fn an_adapter_beside_the_weights_is_refused_unless_it_is_asked_for() {
    let (model, case) = (own_copy("llama_lora"), case("llama_lora"));
    copy_into(&case.join("adapter"), model.path());
    let flags = "--no-shuffle --per-device-train-batch-size 12 --max-steps 1";
    let output = Output { model: model.path().to_owned(), ..Output::new("llama_lora", flags) };
    let words = ["has an adapter beside its weights"];
    assert_refusal(&output.train(""), &words);
    assert_refusal(&output.train(&format!("--adapter {}", case.join("adapter").display())), &words);
    assert_refusal(&export(model.path(), &["--merge-adapter"]).0, &words);
    let loss = output.finish(&format!("--adapter {}", model.path().display())).series("loss")[0];
    assert_close(loss, read_json(case.join("expected.json"))["losses"][0].as_f64().unwrap(), 1e-5, "with the adapter");
}

/// A model of 8 MiB, and an edit of its file that the fingerprint's windows miss.
fn large_model() -> (TempDir, impl Fn(&Path)) {
    let mut config = read_json(case("llama_tied").join("config.json"));
    let rows = (2 << 20) / config["hidden_size"].as_u64().unwrap() as usize;
    config["vocab_size"] = rows.into();
    let model = case_with_config("llama_tied", &config);
    change_tensors(model.path(), |tensors| {
        let table = tensors.get_mut("model.embed_tokens.weight").unwrap();
        *table = table.pad_with_zeros(0, 0, rows - table.dim(0).unwrap()).unwrap();
    });
    let spoil = |model: &Path| {
        let fingerprint = || Weights::open(&[model.join(WEIGHTS)]).unwrap().fingerprint();
        let before = fingerprint();
        edit(&model.join(WEIGHTS), |bytes| bytes[24 << 10] ^= 1);
        assert_eq!(fingerprint(), before);
    };
    (model, spoil)
}

#[test]
fn one_changed_bit_of_a_frozen_tensor_is_noticed() {
    let ((model, spoil), data) =
        (large_model(), crate::training::Data::new(&[serde_json::json!({ "input_ids": [5, 6] })]));
    let outputs = ["--freeze embed_tokens", "--lora-r 2"].map(|flags| {
        let output = Output::new("llama_tied", &format!("{flags} --ranks 2 --resume --save-steps 1"));
        let output = Output { model: model.path().to_owned(), data: data.path(), ..output };
        output.train("--max-steps 1").success();
        output
    });
    spoil(model.path());
    let [frozen, lora] = &outputs;
    let words = ["model.embed_tokens.weight", "other values"];
    outputs.iter().for_each(|output| assert_says(&output.train("--max-steps 2"), 1, &words));
    assert_refusal(&export(&frozen.join("checkpoint-1"), &[]).0, &words);
    let (_, adapter) = export(&lora.join("checkpoint-1"), &[]);
    for source in [lora.folder.path(), &lora.join("checkpoint-1"), adapter.path()] {
        assert_refusal(&export(source, &["--merge-adapter"]).0, &words);
    }
}

#[test]
fn a_merge_takes_the_base_in_other_files_but_with_no_other_configuration() {
    let adapter = Output::new("llama", "--lora-r 2 --max-steps 1").finish("").folder;
    let (base, expected) = (own_copy("llama"), exported(adapter.path(), &["--merge-adapter"]));
    let flags = ["--merge-adapter", "--model", base.path().to_str().unwrap()];
    save_in_parts(read_tensors(base.path().join(WEIGHTS)), base.path());
    assert_identical(&exported(adapter.path(), &flags), &expected, "from parts");

    let mut config = read_json(base.path().join("config.json"));
    config["rms_norm_eps"] = 0.5.into();
    write(&base.path().join("config.json"), config.to_string());
    assert_refusal(&export(adapter.path(), &flags).0, &["is not the base", "rms_norm_eps", "adapter_base.json"]);
    let further = Output { model: base.path().to_owned(), ..Output::new("llama", "--max-steps 1") };
    assert_says(&further.train(&format!("--adapter {}", adapter.path().display())), 0, &["the base is not the one"]);
    fs::remove_file(adapter.path().join("adapter_base.json")).unwrap();
    assert_says(&export(adapter.path(), &flags).0, 0, &["the base is not checked"]);
}
