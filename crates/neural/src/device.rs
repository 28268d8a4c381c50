//! Chooses the device on which training runs.

use std::time::{Duration, Instant};

use burn::backend::Autodiff;
use burn::optim::{AdamConfig, GradientsParams, Optimizer};
use burn::prelude::Backend;
use burn::tensor::backend::AutodiffBackend;
use serde::{Deserialize, Serialize};

use crate::{Cpu, Mlp, Weights};

/// A trial is of about the size of the networks and batches that stis trains.
const TRIAL_WIDTHS: [usize; 4] = [64, 96, 96, 1];
const TRIAL_BATCH: usize = 128;
const TRIAL_STEPS: usize = 10;
/// A GPU multiplies matrices with fewer digits, so its losses may differ by this share.
const TOLERANCE: f32 = 0.05;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum DevicePreference {
    /// Takes the GPU if it works and is faster.
    Auto,
    Cpu,
    /// Takes the GPU if it works.
    Cuda,
    /// Takes the CPU, since a trainer that may have had the GPU has died.
    AfterFailure,
}

/// Wraps training that can run on whichever Burn backend is chosen.
pub trait Work {
    type Output;

    /// `place` names the device and, where a GPU was wanted and is not used, says why.
    fn run<B: AutodiffBackend>(self, device: B::Device, place: String) -> Self::Output;
}

/// Holds what a few real steps of training gave on one device.
pub struct DeviceTrial {
    losses: Vec<f32>,
    /// The time is that of the later steps, when every kernel has been compiled.
    pub time: Duration,
}

impl DeviceTrial {
    /// Every device starts from the same weights and batch.
    pub fn on<B: AutodiffBackend>(device: &B::Device) -> Self {
        Cpu::seed(&Default::default(), 0);
        let weights = Weights::of(&Mlp::<Cpu>::new(&TRIAL_WIDTHS, &Default::default()));
        let mut network = weights.load(Mlp::<B>::new(&TRIAL_WIDTHS, device)).expect("the weights fit");
        let (mut optimizer, mut random) = (AdamConfig::new().init(), fastrand::Rng::with_seed(0));
        let [inputs, targets] = [TRIAL_WIDTHS[0], 1].map(|width| {
            crate::tensor::<B, 2>(
                (0..TRIAL_BATCH * width).map(|_| random.f32()).collect(),
                [TRIAL_BATCH, width],
                device,
            )
        });
        let (mut losses, mut start) = (Vec::new(), Instant::now());
        for step in 0..2 * TRIAL_STEPS {
            if step == TRIAL_STEPS {
                start = Instant::now();
            }
            let loss = (network.forward(inputs.clone()) - targets.clone()).square().mean();
            let gradients = GradientsParams::from_grads(loss.backward(), &network);
            network = optimizer.step(1e-3, network, gradients);
            losses.extend(crate::read(loss));
        }
        Self { losses, time: start.elapsed() }
    }

    pub fn agrees_with(&self, other: &Self) -> bool {
        self.losses.iter().zip(&other.losses).all(|(ours, theirs)| (ours / theirs - 1.0).abs() <= TOLERANCE)
    }
}

pub fn run<W: Work>(preference: DevicePreference, work: W) -> W::Output {
    let place = match preference {
        DevicePreference::Cpu => "cpu".into(),
        #[cfg(feature = "cuda")]
        DevicePreference::AfterFailure => "cpu, because an earlier trainer failed".into(),
        #[cfg(feature = "cuda")]
        DevicePreference::Auto | DevicePreference::Cuda => match try_cuda(preference == DevicePreference::Auto) {
            Ok(()) => return work.run::<Autodiff<burn_cuda::Cuda>>(Default::default(), "cuda".into()),
            Err(cause) => format!("cpu, because {cause}"),
        },
        #[cfg(not(feature = "cuda"))]
        _ => "cpu, because this build has no CUDA".into(),
    };
    work.run::<Autodiff<Cpu>>(Default::default(), place)
}

/// Burn panics where there is no driver, no GPU or no kernel compiler, and does so on a thread of its own.
#[cfg(feature = "cuda")]
fn try_cuda(must_be_faster: bool) -> Result<(), String> {
    let (report, causes) = std::sync::mpsc::channel();
    let usual_hook = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| drop(report.send(panic.payload_as_str().map(String::from)))));
    let trial = std::panic::catch_unwind(|| DeviceTrial::on::<Autodiff<burn_cuda::Cuda>>(&Default::default()));
    std::panic::set_hook(usual_hook);
    let Ok(trial) = trial else {
        let cause = causes.try_iter().flatten().next().unwrap_or_default();
        return Err(format!(
            "CUDA did not start: {}",
            cause.lines().flat_map(|line| line.split(" - ")).next().unwrap_or_default()
        ));
    };
    let on_cpu = DeviceTrial::on::<Autodiff<Cpu>>(&Default::default());
    if !trial.agrees_with(&on_cpu) {
        return Err("the GPU's first steps gave other losses".into());
    }
    if must_be_faster && on_cpu.time < trial.time { Err("it is faster here than the GPU".into()) } else { Ok(()) }
}
