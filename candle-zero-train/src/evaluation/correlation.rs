//! How well a regression's values follow those that are wanted, as SciPy has it.

/// There are none if either side is constant.
pub(super) fn scores(pairs: &[(f64, f64)]) -> Vec<(&'static str, f64)> {
    let (wanted, predicted): (Vec<f64>, Vec<f64>) = pairs.iter().copied().unzip();
    let both = [("pearson", pearson(&wanted, &predicted)), ("spearman", pearson(&ranks(&wanted), &ranks(&predicted)))];
    if both[0].1.is_finite() && both[1].1.is_finite() { both.to_vec() } else { Vec::new() }
}

fn pearson(first: &[f64], second: &[f64]) -> f64 {
    let [first, second] = [first, second].map(|all| {
        let mean = all.iter().sum::<f64>() / all.len() as f64;
        Vec::from_iter(all.iter().map(|value| value - mean))
    });
    let dot = |one: &[f64], other: &[f64]| one.iter().zip(other).map(|(one, other)| one * other).sum::<f64>();
    dot(&first, &second) / (dot(&first, &first) * dot(&second, &second)).sqrt()
}

/// Equal values share the mean of their places.
fn ranks(values: &[f64]) -> Vec<f64> {
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    let rank =
        |value| (sorted.partition_point(|own| own < value) + sorted.partition_point(|own| own <= value)) as f64 / 2.0;
    values.iter().map(rank).collect()
}
