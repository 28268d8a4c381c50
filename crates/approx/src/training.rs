//! Turns a sample into a model: trains the GAN in rounds, generates rows, and pairs the held-out rows with them.

use burn::tensor::backend::AutodiffBackend;
use fastrand::Rng;
use itertools::Itertools;
use neural::job::{FORMAT, Job, Round, RoundCallback};

use crate::coverage;
use crate::encoding::RowEncoding;
use crate::gan::{BATCH, Gan};
use crate::model::{self, TableModel};
use crate::pairing::pair;
use crate::sample::TableSample;
use crate::strata::{self, StratumSplit};

const GAN_ROUNDS: usize = 9;
const ROUNDS: usize = GAN_ROUNDS + 1;
/// A round has this many steps of the generator for each batch of training rows, up to `MOST_STEPS`.
const EPOCHS: usize = 2;
const MOST_STEPS: usize = 150;
const CRITIC_STEPS: usize = 3;
const RATE: f64 = 1e-3;

/// Describes a row by naming, for each column, the row of the sample that has its value.
type Donors = Vec<usize>;

/// The job's input is a `TableSample`, and its last state is a `TableModel`. Returns `None` if training diverged.
pub fn train<B: AutodiffBackend>(job: &Job, device: &B::Device, report: RoundCallback) -> Option<()> {
    let sample = FORMAT.decode::<TableSample>(&job.input).ok()?;
    let mut random = Rng::with_seed(job.seed);
    let encoding = RowEncoding::new(&sample);
    let strata = strata::of(&sample, &mut random);
    let width = encoding.generated();
    let first = job.start.round.number;
    B::seed(device, job.seed);
    let weights = if first > 0 { FORMAT.decode(&job.start.state).ok() } else { None };
    let mut gan = Gan::<B>::new(width.max(1), strata.len(), weights.as_ref(), device)?;

    let rows = strata
        .iter()
        .enumerate()
        .flat_map(|(label, it)| it.training.iter().map(move |&row| (label, row)))
        .collect_vec();
    let steps = if width == 0 { 0 } else { (EPOCHS * rows.len()).div_ceil(BATCH).min(MOST_STEPS) };
    for round in first..GAN_ROUNDS {
        for step in round * steps..(round + 1) * steps {
            let rate = RATE * (1.0 - step as f64 / (GAN_ROUNDS * steps) as f64);
            for turn in 1..=CRITIC_STEPS {
                let (labels, batch): (Vec<_>, Vec<_>) =
                    (0..BATCH).filter_map(|_| random.choice(&rows).copied()).unzip();
                let real = batch
                    .into_iter()
                    .cartesian_product(0..width)
                    .map(|(row, axis)| encoding.within(row, axis, random.f32()));
                gan.train_critic(real.collect(), &labels, rate, &mut random);
                if turn == CRITIC_STEPS {
                    gan.train_generator(&labels, rate, &mut random);
                }
            }
        }
        report(Round::new("training the generator", round + 1, ROUNDS), FORMAT.encode(&gan.weights()));
    }

    let generate = |(label, stratum): (usize, &StratumSplit)| {
        let numbers = gan.generate(&vec![label; stratum.kept], &mut random);
        if !numbers.iter().all(|it| it.is_finite()) {
            return None;
        }
        Some(decode(&sample, &encoding, stratum, &numbers, &mut random))
    };
    let generated: Vec<_> = strata.iter().enumerate().map(generate).collect::<Option<_>>()?;
    let model = calibrate(&sample, &encoding, &strata, &generated, &mut random);
    report(Round::new("calibrating", ROUNDS, ROUNDS), model.to_bytes());
    Some(())
}

/// Replaces each generated value with a nearby one from a training row, so that it is valid whatever its type.
fn decode(
    sample: &TableSample,
    encoding: &RowEncoding,
    stratum: &StratumSplit,
    numbers: &[f32],
    random: &mut Rng,
) -> Vec<Donors> {
    let (training, width) = (&stratum.training, encoding.generated());
    let labelled = (0..stratum.kept).map(|_| vec![training[random.usize(..training.len())]; sample.columns.len()]);
    let mut rows = labelled.collect_vec();
    for column in sample.grouping..sample.columns.len() {
        let shares = (0..training.len()).map(|_| random.f32()).collect_vec();
        let anchors = (training.len(), |at: usize, axis| encoding.within(training[at], axis, shares[at]));
        let nearest = pair(anchors, (stratum.kept, |row, axis| numbers[row * width + axis]), encoding.axes_of(column));
        rows.iter_mut().zip(nearest).for_each(|(row, at)| row[column] = training[at]);
    }
    rows
}

fn calibrate(
    sample: &TableSample,
    encoding: &RowEncoding,
    strata: &[StratumSplit],
    generated: &[Vec<Donors>],
    random: &mut Rng,
) -> TableModel {
    let rank = |donors: &Donors, axis: usize| encoding.rank(donors[encoding.column_of(axis)], axis);
    let (mut twins, mut weights) = (Vec::new(), Vec::new());
    for (StratumSplit { held_out, kept, .. }, rows) in strata.iter().zip(generated) {
        let anchors = (rows.len(), |at: usize, axis| rank(&rows[at], axis));
        let paired =
            pair(anchors, (held_out.len(), |at: usize, axis| encoding.rank(held_out[at], axis)), 0..encoding.width());
        let first = weights.len();
        weights.resize(first + rows.len(), 0);
        paired.iter().for_each(|twin| weights[first + twin] += 1);
        twins.extend(paired[..*kept].iter().map(|twin| (first + twin) as u16));
    }
    let real = strata.iter().flat_map(|it| &it.held_out[..it.kept]).map(|&row| vec![row; sample.columns.len()]);
    let rows = real.chain(generated.concat()).collect_vec();
    let column = |(at, column): (usize, &crate::sample::SampleColumn)| {
        let codes = rows.iter().map(|donors| column.codes[donors[at]]).collect_vec();
        let used = codes.iter().copied().sorted_unstable().dedup().collect_vec();
        model::ModelColumn {
            values: used.iter().map(|&code| column.values[code as usize].clone()).collect(),
            codes: codes.iter().map(|code| used.partition_point(|other| other < code) as u16).collect(),
        }
    };
    let model = TableModel {
        origin: sample.origin.clone(),
        table_rows: sample.table_rows,
        columns: sample.columns.iter().enumerate().map(column).collect(),
        coverage: 0.0,
        strata: strata
            .iter()
            .map(|it| model::Stratum { share: it.share, held_out: it.held_out.len(), kept: it.kept })
            .collect(),
        twins,
        weights,
    };
    TableModel {
        coverage: coverage::measure(&model, |row, axis| rank(&rows[row], axis), encoding, strata, random),
        ..model
    }
}
