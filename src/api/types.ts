// `npm run build:types` writes ./contract.ts from the server's OpenAPI file.
import type { components } from './contract';

type Schemas = components['schemas'];

/** The contract lets old servers leave fields out. The one installed with this page sends all. */
type Complete<T> = T extends object ? { [Key in keyof T]-?: Complete<T[Key]> } : T;

/** A value of the API as the server answers it. */
export type Answered<Name extends keyof Schemas> = Complete<Schemas[Name]>;

export type Action = Schemas['Action'];
export type ActionRequest = Schemas['ActionRequest'];
export type CellOutput = Schemas['CellOutput'];
export type GpuChoice = Schemas['GpuChoice'];
export type KernelChange = Schemas['KernelChange'];
export type PreferencesChange = Schemas['PreferencesChange'];
export type WaitRequest = Schemas['WaitRequest'];

export type Cost = Answered<'Cost'>;
export type DoctorReport = Answered<'DoctorReport'>;
export type Explanation = Kernel['explanations'][number];
export type Finding = Answered<'Finding'>;
export type Gpu = Answered<'Gpu'>;
export type History = Answered<'History'>;
export type GpuMemory = Schemas['GpuMemory'];
export type Holder = Answered<'Holder'>;
export type HolderDetails = Answered<'HolderDetails'>;
export type JournalEntry = Answered<'JournalEntry'>;
export type Kernel = Answered<'Kernel'>;
export type Outcome = Answered<'Outcome'>;
export type Part = Schemas['Part'];
export type Preferences = Answered<'Preferences'>;
export type Remedy = Answered<'Remedy'>;
export type State = Answered<'State'>;
export type Usage = Answered<'Usage'>;
export type Waiter = Answered<'Waiter'>;
