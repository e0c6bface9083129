import js from '@eslint/js';
import reactHooks from 'eslint-plugin-react-hooks';
import { defineConfig, globalIgnores } from 'eslint/config';
import typescript from 'typescript-eslint';

export default defineConfig(
  globalIgnores(['*', '!src', '!ui-tests', 'src/api/contract.ts', '**/test-results']),
  {
    files: ['**/*.ts', '**/*.tsx'],
    extends: [js.configs.recommended, typescript.configs.recommendedTypeChecked],
    languageOptions: { parserOptions: { projectService: true } },
    rules: { curly: 'error', eqeqeq: 'error' }
  },
  {
    files: ['src/**/*.ts', 'src/**/*.tsx'],
    extends: [reactHooks.configs['recommended-latest']],
    rules: {
      // Signals take a method and its `this` as two arguments.
      '@typescript-eslint/unbound-method': 'off',
      'no-restricted-syntax': [
        'error',
        {
          selector: 'JSXText[value=/[A-Za-z]/]',
          message: 'Pass text through `trans`, so that it can be translated.'
        },
        {
          selector:
            'JSXAttribute[name.name="dangerouslySetInnerHTML"], [property.name="innerHTML"]',
          message: 'Names and error output come from users, and must stay text.'
        },
        {
          selector: 'MemberExpression[property.name="addCommand"]',
          message: 'Use `addCommand` of once.ts, so that the command cannot run twice.'
        }
      ]
    }
  }
);
