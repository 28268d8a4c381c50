//! Chooses the device on which training runs.

use burn::backend::Autodiff;
use burn::tensor::backend::AutodiffBackend;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum DevicePreference {
    Auto,
    Cpu,
    Cuda,
}

/// Wraps training that can run on whichever Burn backend is chosen.
pub trait Work {
    type Output;

    /// `place` names the device and, where a GPU was wanted and is not used, says why.
    fn run<B: AutodiffBackend>(self, device: B::Device, place: String) -> Self::Output;
}

pub fn run<W: Work>(preference: DevicePreference, work: W) -> W::Output {
    let place = match preference {
        DevicePreference::Cpu => "cpu".into(),
        #[cfg(feature = "cuda")]
        DevicePreference::Auto | DevicePreference::Cuda => match try_cuda() {
            Ok(()) => return work.run::<Autodiff<burn_cuda::Cuda>>(Default::default(), "cuda".into()),
            Err(cause) => format!("cpu, because CUDA did not start: {cause}"),
        },
        #[cfg(not(feature = "cuda"))]
        DevicePreference::Auto | DevicePreference::Cuda => "cpu, because this build has no CUDA".into(),
    };
    work.run::<Autodiff<crate::Cpu>>(Default::default(), place)
}

/// Burn panics where there is no driver, no GPU or no kernel compiler, and does so on a thread of its own.
#[cfg(feature = "cuda")]
fn try_cuda() -> Result<(), String> {
    let (report, causes) = std::sync::mpsc::channel();
    let usual_hook = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| drop(report.send(panic.payload_as_str().map(String::from)))));
    let square = || crate::read(crate::tensor::<burn_cuda::Cuda, 1>(vec![3.0], [1], &Default::default()).square());
    let works = std::panic::catch_unwind(square).is_ok_and(|result| result == [9.0]);
    std::panic::set_hook(usual_hook);
    let cause = causes.try_iter().flatten().next().unwrap_or_else(|| "a kernel gave a wrong result".into());
    if works { Ok(()) } else { Err(cause.lines().flat_map(|line| line.split(" - ")).next().unwrap_or_default().into()) }
}
